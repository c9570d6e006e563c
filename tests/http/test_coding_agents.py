"""Requests with the shapes that Codex and Claude Code send, over a scripted engine."""

import dataclasses
import json

import openai
import pydantic
import pytest

from server.frontend.text.chat_template import ChatTemplate
from server.http.protocols import hosted_tools
from server.http.protocols.responses.custom_input import InputDecoder, read_input
from server.http.protocols.responses.request import ResponsesRequest
from tests.support.agent_model import TEMPLATE, xml_call
from tests.support.scripted import CONTEXT_LENGTH, ScriptedServer, error_of

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EVENT = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
TASK = {"role": "user", "content": "Fix it."}
SCHEMA = {"type": "object", "properties": {"page": {"type": "integer"}}}
READ = {"type": "function", "name": "read", "strict": False, "parameters": SCHEMA}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
WIKI = {"type": "namespace", "name": "wiki", "description": "Our pages.", "tools": [READ, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
WEB = {"type": "web_search", "external_web_access": False}
DIFF = '+print("é\\n")\n-\t😀'


@pytest.fixture(scope="module")
def shared_server(byte_tokenizer):
    template = ChatTemplate(TEMPLATE, "test", {})
    server = ScriptedServer(dataclasses.replace(byte_tokenizer, chat_template=template))
    yield server
    server.close()


def post(server, path=RESPONSES, **body):
    history = {"input" if path.startswith(RESPONSES) else "messages": [TASK]}
    return server.http.post(path, json=history | body)


def prompt_of(server, path=RESPONSES, **body):
    response = post(server, path, **body)
    assert response.status_code == 200, response.text
    return server.tokenizer.decode(server.engine.submitted[-1].prompt, skip_special_tokens=False)


def stream(server, **body):
    lines = post(server, stream=True, **body).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    for event in events:
        EVENT.validate_python(event)
    return events


def without_ids(items):
    return [{key: item[key] for key in item.keys() - {"id", "call_id", "status"}} for item in items]


def text_parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def test_a_new_run_of_codex_keeps_the_prefix(server):
    prompts = []
    for run in ("1", "2"):
        turns = [("developer", ["Be careful."]), ("developer", ["Skills", "Permissions"])]
        turns += [("user", ["Environment"]), ("user", [f"Task {run}"])]
        items = [
            {
                "type": "message",
                "id": run,
                "role": role,
                "content": text_parts("input_text", *texts),
            }
            for role, texts in turns
        ]
        body = {
            "input": items,
            "tools": [READ, PATCH, WIKI, SEARCH, WEB],
            "reasoning": {"summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "text": {"verbosity": "low"},
            "prompt_cache_key": run,
            "client_metadata": {"x-codex-window-id": run},
        }
        prompts.append(prompt_of(server, store=False, stream=True, **body))
    assert prompts[0].replace("Task 1", "Task 2") == prompts[1]
    assert "Be careful.\nSkills\nPermissions" in prompts[0]


def test_claude_codes_next_request_keeps_the_prefix(server):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "1"}
    call = {"type": "tool_use", "id": "1", "name": "Read", "input": {"page": 7}}
    history = [
        TASK | {"content": text_parts("text", "Reminder", "Fix it.")},
        {"role": "system", "content": text_parts("text", "Environment")},
        {"role": "assistant", "content": [thought, call]},
        TASK | {"content": [{"type": "tool_result", "tool_use_id": "1", "content": "Done."}]},
        {"role": "system", "content": text_parts("text", "A file has changed.")},
    ]
    prompts = []
    for length in (2, 5):
        billing = f"x-anthropic-billing-header: cc_version=2.1.{length}; cc_entrypoint=sdk-cli;"
        body = {
            "messages": history[:length],
            "system": text_parts("text", billing, "Be careful."),
            "tools": [{"name": "Read", "input_schema": SCHEMA}],
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }
        prompts.append(prompt_of(server, f"{MESSAGES}?beta=true", max_tokens=32000, **body))
    assert prompts[1].startswith(prompts[0] + "Hm.")
    assert ("Environment" in prompts[0], "A file has changed." in prompts[1]) == (True, True)


def test_each_kind_of_call_has_its_item_and_goes_back_as_the_model_wrote_it(server):
    calls = [xml_call(name, page=7) for name in ("read", "wiki.read", "tool_search")]
    calls += [xml_call(name, input=DIFF) for name in ("patch", "wiki.patch")]
    server.say(reply := "Hm.\n</think>\n\n" + "\n".join(calls))
    tools = [READ, PATCH, WIKI, SEARCH, WEB]
    whole, events = post(server, tools=tools).json(), stream(server, tools=tools)
    openai.types.responses.Response.model_validate(whole)
    function = {"type": "function_call", "name": "read", "arguments": '{"page": 7}'}
    custom = {"type": "custom_tool_call", "name": "patch", "input": DIFF}
    assert without_ids(whole["output"][1:]) == [
        function,
        function | {"namespace": "wiki"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"page": 7}},
        custom,
        custom | {"namespace": "wiki"},
    ]
    assert whole["tools"][-1] == WEB
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert without_ids(done) == without_ids(whole["output"])
    *deltas, last = [event for event in events if event.get("item_id") == done[-1]["id"]]
    assert {event["type"] for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert len(deltas) > 1
    assert "".join(event["delta"] for event in deltas) == last["input"] == DIFF

    first = prompt_of(server, tools=tools)
    assert first.count("Our pages.") == 1
    result = {"type": "custom_tool_call_output", "call_id": done[-1]["call_id"], "output": "Done."}
    second = prompt_of(server, tools=tools, input=[TASK, *done, result])
    assert second.startswith(first + reply)
    assert "<tool_response>\nDone." in second


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (json.dumps({"input": DIFF}), DIFF),
        (json.dumps({"input": DIFF, "more": "x"}, ensure_ascii=False, indent=1), DIFF),
        (json.dumps({"why": "x" * 99, "input": DIFF}), DIFF),
        (json.dumps({"patch": DIFF}), DIFF),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("{}", ""),
    ],
)
@pytest.mark.parametrize("size", [1, 5, 999])
def test_a_custom_input_is_the_same_however_it_is_split(arguments, expected, size):
    decoder = InputDecoder()
    texts = [decoder.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(texts) + decoder.finish(arguments) == read_input(arguments) == expected


def test_a_custom_call_that_is_cut_short_carries_no_input(server):
    server.say("</think>\n\n" + xml_call("patch", input=DIFF).partition("-")[0])
    events = stream(server, tools=[PATCH])
    call, text = (event["item"] for event in events if event["type"].endswith("item.done"))
    assert (call["status"], call["input"]) == ("incomplete", "")
    assert events[-1]["response"]["output"] == [text]


def test_a_custom_tools_grammar_reaches_the_frontend_and_the_model():
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}
    tools = [PATCH, WIKI | {"tools": [PATCH | {"format": grammar}]}]
    chat = ResponsesRequest.model_validate({"input": "Hi", "tools": tools}).generation.prompt
    ((name, constraint),) = chat.tool_grammars.items()
    assert (name, constraint.kind, constraint.source) == ("wiki.patch", "regex", "[0-9]+")
    assert "[0-9]+" in json.dumps(chat.tools[1])


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "function", "name": "read"}, ["read"]),
        ({"type": "function", "name": "read", "namespace": "wiki"}, ["wiki.read"]),
        ({"type": "custom", "name": "patch"}, ["wiki.patch"]),
        ({"type": "allowed_tools", "tools": [WIKI, WEB]}, ["wiki.read", "wiki.patch"]),
    ],
)
def test_tool_choice_finds_a_tool_in_its_namespace(choice, names):
    body = {"input": "Hi", "tools": [READ, WIKI, WEB], "tool_choice": choice}
    chat = ResponsesRequest.model_validate(body).generation.prompt
    offered = [tool["function"]["name"] for tool in chat.tools]
    assert (offered if chat.tool_choice == "auto" else [chat.tool_choice.name]) == names


@pytest.mark.parametrize(
    ("path", "tool", "forced"),
    [
        (RESPONSES, WEB, [{"type": "web_search"}, "required"]),
        (RESPONSES, {"type": "tool_search"}, [{"type": "tool_search"}]),
        (
            MESSAGES,
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
            [{"type": "tool", "name": "web_search"}, {"type": "any"}],
        ),
    ],
)
def test_a_hosted_tool_is_left_out_and_cannot_be_forced(server, caplog, path, tool, forced):
    hosted_tools._log_once.cache_clear()
    assert prompt_of(server, path, tools=[tool]) == prompt_of(server, path)
    for choice in forced:
        response = post(server, path, tools=[tool], tool_choice=choice)
        assert (response.status_code, "tool_choice" in response.text) == (400, True)
    assert caplog.text.count("_search is left out") == 1


def test_a_tool_that_codex_finds_can_be_called_and_keeps_the_prefix(server):
    server.say("</think>\n\n" + xml_call("wiki.read", page=7))
    history = [
        TASK,
        {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {}},
        {"type": "tool_search_output", "call_id": "1", "execution": "client", "tools": [WIKI]},
    ]
    before = prompt_of(server, tools=[SEARCH])
    after = prompt_of(server, tools=[SEARCH], input=history)
    assert after.startswith(before)
    assert '"name": "wiki.read"' in after
    (call,) = post(server, tools=[SEARCH], input=history).json()["output"]
    assert (call["namespace"], call["name"], call["arguments"]) == ("wiki", "read", '{"page": 7}')


def test_additional_tools_join_those_of_the_request(server):
    item = {"type": "additional_tools", "role": "developer", "tools": [WIKI]}
    assert prompt_of(server, input=[item, TASK]) == prompt_of(server, tools=[WIKI])


def test_a_tool_that_claude_code_finds_can_be_called_and_keeps_the_prefix(server):
    server.say(xml_call("Fetch", page=7))
    search = {"name": "Search", "input_schema": SCHEMA}
    tools = [search, {"name": "Fetch", "input_schema": SCHEMA, "defer_loading": True}]
    call = {"type": "tool_use", "id": "1", "name": "Search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "Fetch"}] * 2
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    history = [TASK, {"role": "assistant", "content": [call]}, TASK | {"content": [result]}]
    before = prompt_of(server, MESSAGES, tools=[search])
    after = prompt_of(server, MESSAGES, tools=tools, messages=history)
    assert after.startswith(before)
    assert after.count('"name": "Fetch"') == 1
    reply = post(server, MESSAGES, tools=tools, messages=history).json()
    assert reply["content"][0]["input"] == {"page": 7}
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert '"name": "Fetch"' in prompt_of(server, MESSAGES, tools=[*tools, hosted])


def long_history(tasks, rounds):
    """Return tasks of several tool rounds each. A round takes over an eighth of the context."""
    items = [{"role": "developer", "content": "Be brief."}]
    for task in range(tasks):
        items.append({"role": "user", "content": f"Task {task}."})
        for step in range(rounds):
            output = f"Result {task}.{step}".ljust(CONTEXT_LENGTH // 8, "!")
            call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
            items += [call, {"type": "function_call_output", "call_id": "1", "output": output}]
    return items


@pytest.mark.parametrize(
    ("tasks", "rounds", "kept", "dropped"),
    [
        (9, 1, ["Task 4.", "Result 4.0", "Result 8.0"], ["Task 2.", "Result 3.0"]),
        (2, 20, ["Task 1.", "Result 1.15", "Result 1.19"], ["Task 0.", "Result 1.14"]),
    ],
)
def test_truncation_drops_the_oldest_turns(server, tasks, rounds, kept, dropped):
    body = {"input": long_history(tasks, rounds), "max_output_tokens": CONTEXT_LENGTH // 4}
    assert error_of(post(server, **body), 400)["param"] == "input"
    prompt = prompt_of(server, truncation="auto", **body)
    assert [text for text in ["Be brief.", *kept, *dropped] if text in prompt] == [
        "Be brief.",
        *kept,
    ]
    assert prompt.count("<function=read>") == prompt.count("Result")
    counted = post(server, f"{RESPONSES}/input_tokens", truncation="auto", **body).json()
    assert counted["input_tokens"] == len(server.engine.submitted[-1].prompt)


def test_truncation_keeps_what_fits_and_never_cuts_a_message(server):
    history = long_history(2, 2)
    assert prompt_of(server, input=history, truncation="auto") == prompt_of(server, input=history)
    history.append({"role": "user", "content": "a" * CONTEXT_LENGTH})
    assert error_of(post(server, input=history, truncation="auto"), 400)["param"] == "input"


def test_only_codex_gets_an_overflow_as_an_event(server):
    body = {"input": "a" * CONTEXT_LENGTH, "stream": True}
    message = error_of(post(server, **body), 400)["message"]
    response = post(server, client_metadata={"x-codex-window-id": "1"}, **body)
    event = json.loads(response.text.partition("data: ")[2])
    assert (response.status_code, event["type"]) == (200, "response.failed")
    assert event["response"]["error"] == {"code": "context_length_exceeded", "message": message}
    other_error = {"tool_choice": "required", "client_metadata": {"x-codex-window-id": "1"}}
    assert error_of(post(server, stream=True, **other_error), 400)["param"] == "tool_choice"


def test_the_sdk_counts_the_input_tokens(server):
    body = {"model": "any", "instructions": "Be brief.", "input": "Hi", "tools": [WIKI, WEB]}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        counted = client.responses.input_tokens.count(**body)
        used = client.responses.create(**body).usage.input_tokens
    assert (counted.object, counted.input_tokens) == ("response.input_tokens", used)
