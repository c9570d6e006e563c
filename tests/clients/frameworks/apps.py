"""An application in each framework, set up by default: `apps.py TASK NAME` prints what it did.

It runs in the frameworks' own environment, and finds the server by the SDKs' usual variables.
"""

import asyncio
import json
import runpy
import sys
from functools import partial

from pydantic import BaseModel

QUESTION = "How is the weather in Paris?"


class Report(BaseModel):
    city: str
    sky: str


def make_tool(asked):
    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "sunny"

    return weather


async def openai_agents(weather, streamed):
    from agents import Agent, Runner, function_tool

    agent = Agent("Forecaster", tools=[function_tool(weather)], output_type=Report)
    if not streamed:
        return (await Runner.run(agent, QUESTION)).final_output
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(model, weather, streamed):
    from pydantic_ai import Agent

    agent = Agent(model, tools=[weather], output_type=Report)
    if not streamed:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output()


async def langchain(weather, streamed):
    from langchain.agents import create_agent

    class final_result(Report):  # LangChain offers it as a tool, and the model knows this name.
        pass

    agent = create_agent("openai:any", tools=[weather], response_format=final_result)
    state = {"messages": [{"role": "user", "content": QUESTION}]}
    if not streamed:
        return (await agent.ainvoke(state))["structured_response"]
    updates = [each async for each in agent.astream(state, stream_mode=["messages", "values"])]
    return [value for mode, value in updates if mode == "values"][-1]["structured_response"]


APPS = {
    "openai-agents": openai_agents,
    "pydantic-ai": partial(pydantic_ai, "openai:any"),
    "pydantic-ai-anthropic": partial(pydantic_ai, "anthropic:any"),
    "langchain": langchain,
}


def ask_litellm(model, text, streamed):
    import litellm

    litellm.suppress_debug_info = True
    messages = [{"role": "user", "content": text}]
    try:
        list(litellm.completion(model, messages, max_tokens=8, stream=streamed))
    except litellm.ContextWindowExceededError:
        print("overflow")


def ask_langchain(model, text, streamed, **options):
    from langchain.chat_models import init_chat_model
    from langchain_core.exceptions import ContextOverflowError

    chat = init_chat_model(model, max_tokens=16, **options)
    try:
        list(chat.stream(text)) if streamed else chat.invoke(text)
    except ContextOverflowError:
        print("overflow")


OVERFLOWS = {
    "litellm": partial(ask_litellm, "openai/any"),
    "litellm-responses": partial(ask_litellm, "openai/responses/any"),
    "litellm-anthropic": partial(ask_litellm, "anthropic/any"),
    "langchain": partial(ask_langchain, "openai:any"),
    "langchain-responses": partial(ask_langchain, "openai:any", use_responses_api=True),
    "langchain-anthropic": partial(ask_langchain, "anthropic:any"),
}


def stay_on_loopback(event, args):
    """Fails before the name of a tracing service is even looked up."""
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = args[0] if event == "socket.getaddrinfo" else args[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            print(f"Tried to reach {host}")  # in case the error is swallowed
            raise PermissionError(host)


def overflow(name):
    for length in (2_000, 200_000):  # The server does not count the tokens of the longer one.
        for streamed in (False, True):
            OVERFLOWS[name]("7" * length, streamed)


async def tool_loop(name):
    for streamed in (False, True):
        asked = []
        report = await APPS[name](make_tool(asked), streamed)
        assert isinstance(report, Report), report
        print(json.dumps({"asked": asked, "report": report.model_dump()}))


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    match sys.argv[1:]:
        case ["tool-loop", name]:
            asyncio.run(tool_loop(name))
        case ["overflow", name]:
            overflow(name)
        case ["script", path]:
            runpy.run_path(path)
