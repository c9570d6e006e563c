"""A chat is fitted to a template that refuses its order of roles, or a call that was cut short."""

import pytest

from tests.support.chats import TOOLS, messages_of, prompt_of, tokenizer_with

TURN = """[{{ m.role }} {{ m.content }}
{%- for call in m.tool_calls %}{{ call.function.name }}
{%- for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}
{%- endfor %}]"""
# As Qwen3.5: it needs a user, takes one system message, and shows only the newest reasoning.
ONE_SYSTEM = (
    """\
{% set state = namespace(query=-1) %}
{% for m in messages %}{% if m.role == 'user' %}{% set state.query = loop.index0 %}{% endif %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('Late system') }}{% endif %}
{% endfor %}
{% if state.query < 0 %}{{ raise_exception('No user') }}{% endif %}
{% for m in messages %}{{ m.reasoning_content if loop.index0 > state.query }}"""
    + TURN
    + "{% endfor %}"
)
# As Mistral, but with no system turn: apart from calls and results, roles must alternate.
ALTERNATING = (
    """\
{% for m in messages if m.role != 'tool' and not m.tool_calls %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate') }}{% endif %}
{% endfor %}
{% for m in messages %}"""
    + TURN
    + "{% endfor %}"
)
ANY_ORDER = "{% for m in messages %}" + TURN + "{% endfor %}"
CALL = "[assistant |c1| city=Paris]"


@pytest.mark.parametrize(
    ("source", "roles", "expected"),
    [
        (ANY_ORDER, "ssas", "[system |s0|][system |s1|][assistant |a2|][system |s3|]"),
        (ONE_SYSTEM, "ssu", "[system |s0|\n\n|s1|][user |u2|]"),
        (ONE_SYSTEM, "uassu", "[user |u0|][assistant |a1|][user |s2|\n\n|s3|\n\n|u4|]"),
        (ONE_SYSTEM, "sus", "[system |s0|][user |u1|][user |s2|]"),
        (ONE_SYSTEM, "ucts", f"[user |u0|]thought1{CALL}[tool |t2|][tool System message:\n|s3|]"),
        (ONE_SYSTEM, "ucst", f"[user |u0|]thought1{CALL}[tool |t3|][tool System message:\n|s2|]"),
        (ONE_SYSTEM, "s", "[system |s0|][user ]"),
        (ONE_SYSTEM, "sct", f"[system |s0|][user ]thought1{CALL}[tool |t2|]"),
        (ONE_SYSTEM, "tu", "[user ][tool |t0|][user |u1|]"),
        (ONE_SYSTEM, "auu", "[assistant |a0|][user |u1|][user |u2|]"),
        (ALTERNATING, "su", "[user |s0|\n\n|u1|]"),
        (ALTERNATING, "uuaa", "[user |u0|\n\n|u1|][assistant |a2|\n\n|a3|]"),
        (ALTERNATING, "aus", "[user ][assistant |a0|][user |u1|\n\n|s2|]"),
        (ALTERNATING, "uac", "[user |u0|][assistant |a1|][user ][assistant |c2| city=Paris]"),
        (ALTERNATING, "uctu", f"[user |u0|]{CALL}[tool |t2|][assistant ][user |u3|]"),
    ],
)
def test_roles_are_changed_only_where_the_template_needs_it(tmp_path, source, roles, expected):
    assert prompt_of(tokenizer_with(source, tmp_path), messages_of(roles)) == expected


def test_a_template_that_takes_the_first_turn_for_the_users_gets_an_empty_one(tmp_path):
    first = "{{ tools[0].function.name if tools }}[user {{ messages[0].content }}]"
    tokenizer = tokenizer_with(first + ANY_ORDER.replace("messages", "messages[1:]"), tmp_path)
    text = prompt_of(tokenizer, messages_of("au"), tools=TOOLS)
    assert text == "weather[user ][assistant |a0|][user |u1|]"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"days": 2, "city": "Par', "days=2 city=Par"),
        ('{"days": [1, 2', "days=[1, 2]"),
        ('{"days": 2, "ci', 'arguments={"days": 2, "ci'),
        ("[1]", "arguments=[1]"),
    ],
)
def test_arguments_that_were_cut_short_become_an_object(tmp_path, arguments, shown):
    text = prompt_of(tokenizer_with(ANY_ORDER, tmp_path), messages_of("uct", arguments))
    assert text == f"[user |u0|][assistant |c1| {shown}][tool |t2|]"


def test_a_template_that_shows_arguments_as_text_gets_them_unchanged(tmp_path):
    source = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    text = prompt_of(tokenizer_with(source, tmp_path), messages_of("uct", '{"city": "Par'))
    assert """'{"city": "Par'""" in text
