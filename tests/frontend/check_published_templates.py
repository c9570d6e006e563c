"""Any chat fits the templates that Qwen and Llama publish. `make test-templates` runs this."""

import os
import re
from itertools import product
from pathlib import Path

import pytest

from tests.support.chats import TOOLS, messages_of, prompt_of, tokenizer_with

NAMES = [
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"),
    *("qwen3_coder", "qwen3_coder_v2", "qwen3_coder_next", "qwen3_5_think", "qwen3_5_nothink"),
    *("llama3", "llama3_1", "llama3_2"),
]
ORDERS = ["".join(roles) for length in (1, 2, 3, 4) for roles in product("suact", repeat=length)]

pytestmark = pytest.mark.parametrize("tools", [(), TOOLS], ids=["plain", "tools"])


@pytest.fixture(scope="module", params=NAMES)
def tokenizer(request, tmp_path_factory):
    source = Path(os.environ["CHAT_TEMPLATES"], f"{request.param}.jinja").read_text()
    return tokenizer_with(source, tmp_path_factory.mktemp("template"))


def test_every_order_of_roles_shows_each_message_once(tokenizer, tools):
    for roles in ORDERS:
        text = prompt_of(tokenizer, messages_of(roles), tools=tools)
        shown = re.findall(r"\|(\w\d)\|", text)
        expected = [f"{letter}{index}" for index, letter in enumerate(roles)]
        assert sorted(shown) == sorted(expected), roles
        assert "st" in roles or shown == expected, roles
        assert text.count("<|im_start|>") in (0, text.count("<|im_end|>") + 1), roles


def test_empty_messages_are_accepted(tokenizer, tools):
    for roles in ORDERS[:155]:
        messages = [message | {"content": ""} for message in messages_of(roles)]
        assert "assistant" in prompt_of(tokenizer, messages, tools=tools)[-60:], roles


@pytest.mark.parametrize("history", ["su", "suct", "ssuctct", "suctsct", "suauct"])
@pytest.mark.parametrize("later", ["s", "ss", "sct", "sctsct"])
def test_a_later_system_message_keeps_the_prompt_before_it(tokenizer, tools, history, later):
    before = prompt_of(tokenizer, messages_of(history), tools=tools, add_generation_prompt=False)
    after = prompt_of(tokenizer, messages_of(history + later), tools=tools)
    assert after.startswith(before.removesuffix("<|im_end|>\n").removesuffix("<|eot_id|>"))


def test_a_system_message_before_a_question_changes_only_that_turn(tokenizer, tools):
    without = prompt_of(tokenizer, messages_of("suctau"), tools=tools)
    text = prompt_of(tokenizer, messages_of("suctasu"), tools=tools)
    assert text.partition("|a4|")[0] == without.partition("|a4|")[0]


@pytest.mark.parametrize("arguments", ['{"city": "Par', '{"city": ["Par", {"', '["Par"]', "Par"])
def test_a_call_that_was_cut_short_is_shown(tokenizer, tools, arguments):
    for roles in ("uct", "ucu"):
        assert "Par" in prompt_of(tokenizer, messages_of(roles, arguments), tools=tools)


@pytest.mark.parametrize("roles", ["a", "sa", "ua", "uaa", "usa", "ucta", "uctsa"])
def test_a_final_assistant_message_can_be_continued(tokenizer, tools, roles):
    messages = messages_of(roles)
    text = prompt_of(tokenizer, messages, tools=tools, continue_final_message=True)
    assert text.endswith(messages[-1]["content"])
