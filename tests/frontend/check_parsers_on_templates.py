"""The parsers read what the published templates write. `make test-templates` runs this."""

import os
from pathlib import Path

import pytest

from server.frontend.events import ReasoningDelta
from server.frontend.grammar.constraint import json_object
from server.frontend.parsers.plan import plan_reply
from server.frontend.request import Chat
from server.frontend.text.options import ChatOptions
from tests.support.chats import messages_of, prompt_of, tokenizer_with
from tests.support.parsing import calls_of, parse, text_of

# Each template's reasoning by default, or None if it gets no reasoning parser
REASONING = {
    "qwen3": "possible",
    "qwen3_thinking_2507": "begun",
    "qwen3_instruct_2507": None,
    "qwen3_5_think": "begun",
    "qwen3_5_nothink": "none",
    "qwen3_coder": None,
    "qwen3_coder_next": None,
    "llama3_1": None,
    "llama3_2": None,
}
ARGUMENTS = {
    "text": "a\n</parameter>\n</tool_call>",
    "empty": "",
    "rows": [{"a": None}],
    "on": True,
}
TYPES = {"text": "string", "empty": "string", "rows": "array", "on": "boolean"}
PARAMETERS = {"type": "object", "properties": {key: {"type": TYPES[key]} for key in TYPES}}
TOOLS = [{"type": "function", "function": {"name": "|c1|", "parameters": PARAMETERS}}]

pytestmark = pytest.mark.parametrize("name", REASONING)


@pytest.fixture
def tokenizer(name, tmp_path):
    return tokenizer_with(Path(os.environ["CHAT_TEMPLATES"], f"{name}.jinja").read_text(), tmp_path)


def test_a_turn_parses_back_to_its_reasoning_and_call(tokenizer, name):
    chat = Chat(messages_of("u"), tools=TOOLS, thinking=True)
    prompt = prompt_of(tokenizer, chat.messages, tools=TOOLS, thinking=True)
    whole = prompt_of(tokenizer, messages_of("uc", ARGUMENTS), tools=TOOLS, thinking=True)
    assert whole.startswith(prompt)
    turn = whole.removeprefix(prompt).partition("<|im_end|>")[0].partition("<|eot_id|>")[0]
    plan = plan_reply(chat, prompt, None, tokenizer.chat_template, ChatOptions())
    events = parse(plan.reply_format, turn, streaming=True)
    assert (text_of(events), calls_of(events)) == ("", [("|c1|", ARGUMENTS)])
    assert text_of(events, ReasoningDelta) == ("thought1" if REASONING[name] else "")


def test_a_format_never_begins_inside_the_reasoning(tokenizer, name):
    chat, answer, template = Chat(messages_of("u")), json_object("key"), tokenizer.chat_template
    prompt = prompt_of(tokenizer, chat.messages)
    plan = plan_reply(chat, prompt, answer, template, ChatOptions())
    assert plan.reply_format.reports_reasoning == bool(REASONING[name])
    assert plan.reply_format.reasoning == (REASONING[name] or "none")
    assert bool(plan.constraint.reasoning_end) == (REASONING[name] in ("begun", "possible"))
    plan = plan_reply(chat, prompt, answer, template, ChatOptions(reasoning_parser="none"))
    closed = prompt + plan.prompt_suffix
    assert plan.constraint == answer and closed.count("<think>") == closed.count("</think>")
