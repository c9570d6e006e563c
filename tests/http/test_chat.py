"""Tools, reasoning and the extra keys of the OpenAI routes, over a scripted engine."""

import dataclasses

import pytest

from server.frontend.grammar.constraint import json_schema
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.options import ChatOptions
from server.http.protocols.openai import ResponseFormat
from tests.support.openai_client import connect, prompt_text
from tests.support.scripted import BOS, CONTEXT_LENGTH, EOS, error_of, events

USER = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
THINKING = "{{ messages[-1].content }}{{ '<think>\n' if enable_thinking }}"


def chat(server, **body):
    return server.http.post("/v1/chat/completions", json={"messages": [USER]} | body)


def complete(server, **body):
    return server.http.post("/v1/completions", json={"prompt": "abcdef"} | body)


def both_ways(server, **options):
    """The whole reply, once the official client has rebuilt the same from a stream."""

    def summary(reply):
        message = reply.choices[0].message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
        assert len({each.id for each in message.tool_calls or ()}) == len(calls)
        reasoning = message.model_extra.get("reasoning_content")
        return reasoning, message.content or None, calls, reply.choices[0].finish_reason

    options |= {"model": "tiny", "messages": [USER]}
    with connect(server, _strict_response_validation=True) as client:
        whole = summary(client.chat.completions.create(**options))
        with client.chat.completions.stream(**options) as stream:
            assert summary(stream.until_done().current_completion_snapshot) == whole
    return whole


def test_calls(server):
    call = ("weather", '{"city": "Paris"}')
    server.say(f"Looking.\n{CALL}\n{CALL}")
    assert both_ways(server, tools=TOOLS) == (None, "Looking.", [call, call], "tool_calls")
    one = both_ways(server, tools=TOOLS, parallel_tool_calls=False)
    assert one == (None, "Looking.", [call], "tool_calls")
    assert both_ways(server, tools=TOOLS, max_tokens=9 + len(CALL))[2:] == ([call], "length")
    server.say(CALL)
    assert chat(server, tools=TOOLS).json()["choices"][0]["message"]["content"] is None
    assert both_ways(server, tools=TOOLS, tool_choice="none") == (None, CALL, [], "stop")


def test_only_the_allowed_tools_are_shown(server):
    tools = [*TOOLS, {"type": "function", "function": {"name": "hidden"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}
    assert chat(server, tools=tools, tool_choice=choice).status_code == 200
    assert "weather" in prompt_text(server) and "hidden" not in prompt_text(server)


def test_a_schema_in_an_unusual_place_is_never_dropped(server):
    schema = {"type": "array"}
    beside = ResponseFormat.model_validate({"type": "json_object", "schema": schema})
    assert beside.constraint() == json_schema(schema, "response_format", strict=False)
    response = chat(server, response_format={"type": "json_schema", "json_schema": schema})
    assert error_of(response, 400)["param"] == "response_format.json_schema.schema"


def test_an_empty_stop_sequence_is_left_out_of_a_message_too(server):
    body = {"messages": [USER], "stop_sequences": ["", "k"]}
    assert server.http.post("/v1/messages", json=body).json()["stop_sequence"] == "k"


def test_a_call_that_is_cut_short_is_text_and_its_logprobs_are_all_there(server):
    server.say(CALL)
    (choice,) = chat(server, tools=TOOLS, max_tokens=58, logprobs=True).json()["choices"]
    assert choice["message"] == {"role": "assistant", "content": CALL[:58]}
    assert len(choice["logprobs"]["content"]) == 58


def test_a_marker_that_is_a_special_token_reaches_the_parser(start, byte_tokenizer):
    backend = type(byte_tokenizer.backend).from_str(byte_tokenizer.backend.to_str())
    backend.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
    changes = {"backend": backend, "special_ids": frozenset(range(BOS, BOS + 4))}
    options = ChatOptions(tool_call_parser="mistral")
    server = start(dataclasses.replace(byte_tokenizer, chat_options=options, **changes))
    server.say("<s>[TOOL_CALLS]weather[ARGS]{}")
    assert both_ways(server, tools=TOOLS) == (None, None, [("weather", "{}")], "tool_calls")


def test_reasoning(start, byte_tokenizer):
    template = ChatTemplate(THINKING, "test", {})
    server = start(dataclasses.replace(byte_tokenizer, chat_template=template))
    server.say("Hm.\n</think>\n\nYes")
    assert both_ways(server, reasoning_effort="low") == ("Hm.", "Yes", [], "stop")
    assert prompt_text(server) == "Hi<think>\n"
    usage = chat(server, reasoning_effort="high").json()["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": len("Hm.\n</think>")}
    assert both_ways(server, reasoning_effort="none")[:2] == (None, "Hm.\n</think>\n\nYes")
    server.say(f"<think>Hm.</think>{CALL}")
    assert both_ways(server, tools=TOOLS)[::3] == ("Hm.", "tool_calls")
    reply = complete(server, max_tokens=10).json()
    assert reply["choices"][0]["text"] == "<think>Hm."


def test_a_template_without_think_tags_gets_no_reasoning_parser(server):
    server.say("<think>Hm.</think>Yes")
    assert both_ways(server)[:2] == (None, "<think>Hm.</think>Yes")


def test_with_the_parser_off_a_format_begins_after_a_closed_think_tag(start, byte_tokenizer):
    template, options = ChatTemplate(THINKING, "test", {}), ChatOptions(reasoning_parser="none")
    server = start(
        dataclasses.replace(byte_tokenizer, chat_template=template, chat_options=options)
    )
    server.say("Hm.</think>Yes")
    assert both_ways(server, reasoning_effort="low")[:2] == (None, "Hm.</think>Yes")
    for keys in ({"regex": "a"}, {"tools": TOOLS, "tool_choice": "required"}):
        assert chat(server, reasoning_effort="low", **keys).status_code == 200
        assert prompt_text(server).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("send", [chat, complete])
def test_hints_and_unknown_keys_change_nothing(server, send):
    send(server)
    hints = {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "safety_identifier": "s"}
    hints |= {"metadata": {"a": "b"}, "store": True, "service_tier": "flex", "made_up": [1]}
    hints |= {"stream_options": {"include_obfuscation": True}, "top_k": 0, "user": "someone"}
    messages = [{"role": "user", "id": 1, "content": [{"type": "text", "text": "Hi", "x": 1}]}]
    for stop in ("", [""]):
        assert send(server, messages=messages, stop=stop, **hints).status_code == 200
    first, *others = [(each.prompt, each.sampling) for each in server.engine.submitted]
    assert others == [first] * 2
    assert send(server, top_p=0).status_code == 200
    assert server.engine.submitted[-1].sampling.temperature == 0


def test_an_assistants_turn_may_be_empty_or_continued(server):
    chat(server, messages=[USER, {"role": "assistant", "content": None}, USER])
    assert prompt_text(server) == "<|user|>Hi</s><|assistant|></s><|user|>Hi</s><|assistant|>"
    chat(
        server, messages=[USER, {"role": "assistant", "content": "Re"}], continue_final_message=True
    )
    assert prompt_text(server) == "<|user|>Hi</s><|assistant|>Re"


def test_tokenize_gives_the_prompt_of_a_chat(server):
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"cut": '}}
    messages = [
        {"role": "user", "content": "</s>"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "</s>"},
    ]
    assert chat(server, messages=messages, tools=TOOLS).status_code == 200
    reply = server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()
    assert reply["tokens"] == server.engine.submitted[-1].prompt
    assert reply["tokens"].count(EOS) == 4  # a system turn and these three
    assert server.http.post("/tokenize", json={"prompt": "</s>"}).json()["tokens"] == [EOS]
    error_of(server.http.post("/tokenize", json={"prompt": "a", "messages": messages}), 400)


def test_a_tool_is_written_out_with_its_keys_in_their_order(server):
    function = {"strict": False, "x": 1, "description": None, "name": "f"}
    chat(server, tools=[{"type": "function", "function": function}])
    assert '{"strict": false, "name": "f"}' in prompt_text(server)


@pytest.mark.parametrize("send", [chat, complete])
def test_token_ids_and_continuous_usage(server, send):
    def prompt_ids(reply):
        return (reply if send is chat else reply["choices"][0]).get("prompt_token_ids")

    script = server.say("é")
    assert "token_ids" not in send(server).text
    reply = send(server, return_token_ids=True).json()
    prompt = server.engine.submitted[-1].prompt
    assert (prompt_ids(reply), reply["choices"][0]["token_ids"]) == (prompt, script)

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = events(send(server, return_token_ids=True, stream=True, stream_options=options))
    assert [prompt_ids(chunk) for chunk in chunks] == [prompt] + [None] * (len(chunks) - 1)
    assert [at for chunk in chunks for at in chunk["choices"][0].get("token_ids", ())] == script
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert chunks[-1]["usage"] == last["usage"] == reply["usage"]


def test_truncation_keeps_the_end(server):
    reply = complete(server, truncate_prompt_tokens=2, echo=True).json()
    assert reply["choices"][0]["text"] == "efok"
    long = [{"role": "user", "content": "a" * 10 * CONTEXT_LENGTH}]
    reply = chat(server, messages=long, truncate_prompt_tokens=-1, max_tokens=5).json()
    assert reply["usage"]["prompt_tokens"] == CONTEXT_LENGTH - 5
    assert prompt_text(server).endswith("a</s><|assistant|>")


def test_an_error_in_a_batch_names_its_prompt(server):
    assert error_of(complete(server, prompt=["a", "b", ""]), 400)["message"].startswith("prompt[2]")
    response = server.generate([{}, {"stop_token_ids": [999]}], text=["a", "b"])
    assert error_of(response, 400)["message"].startswith("text[1]")
