"""Each family's output gives the same reasoning, text and calls, however it is cut into tokens."""

import gc
import json
import random
import subprocess
import sys

import pytest

from server.frontend.events import ReasoningDelta, TextDelta, ToolArgumentsDelta, ToolCallStarted
from server.frontend.parsers.reply import ReplyFormat
from server.frontend.parsers.tools import choose_syntax
from tests.support.parsing import calls_of, parse, text_of

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "unit": {"$ref": "#/$defs/Unit"},
    "tags": {"type": "array"},
}
FUNCTIONS = {
    "weather": {"properties": PROPERTIES, "$defs": {"Unit": {"enum": ["1", "c"]}}},
    "now": {},
    "find": {
        "oneOf": [
            {"$ref": "#/$defs/ById"},
            {"allOf": [{"properties": {"page": {"type": "integer"}}}]},
        ],
        "anyOf": [{"properties": {"rows": {"type": "array"}, "by": {"type": ["object", "null"]}}}],
        "required": ["rows"],
        "$defs": {"ById": {"properties": {"id": {"type": "string"}}}},
    },
}
PARIS, NOW = ("weather", {"city": "Paris"}), ("now", {})
HARD = {"city": 'a "}]\\\n</tool_call> é🙂', "tags": [{"a": [1, -2.5e3, None]}, "{"], "days": 3}
TEXTS_WITH_TAGS = [
    "<a>\n  <parameter>x</parameter>\n</a>",
    "a\n</parameter>\n</parameter>\nb</parameter>",
    "a\n</function>\nb\n</tool_call>\n<parameter=other>\n<parameter=city>",
    "</function> ends it",
    "a\n</parameter>\n</tool_call>",
]
PYTHON_VALUE = [{"it's": 'a "b" \\ True, ]\n\x00\U000e0001', "ok": False}, None, -1.5]
PARIS_JSON = '{"name": "weather", "arguments": {"city": "Paris"}}'
PARIS_HERMES = f"<tool_call>\n{PARIS_JSON}\n</tool_call>"
PARIS_XML = "<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>"


def xml(name="weather", /, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


# The parser, the output, and the text and the calls that it holds
GOOD = [
    ("hermes", f"Let me look.\n\n{PARIS_HERMES}\n{PARIS_HERMES}\n", "Let me look.", [PARIS] * 2),
    ("hermes", f"a < b\n{PARIS_HERMES}\nDone. ", "a < b\nDone. ", [PARIS]),
    ("hermes", f"{PARIS_HERMES}\n\nDone", "Done", [PARIS]),
    ("hermes", '<tool_call>{"arguments": {"city": "Paris"}, "name": "weather"}', "", [PARIS]),
    ("hermes", '<tool_call>{"name": "now"}</tool_ca', "", [NOW]),
    ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', "", [NOW]),
    ("hermes", f"<tool_call>{PARIS_JSON[:-1]}\n</tool_call>", "", [PARIS]),
    ("hermes", f"<tool_call>{PARIS_JSON}\n{PARIS_JSON}</tool_call>", "", [PARIS] * 2),
    ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>', "", [("other", {})]),
    (
        "hermes",
        f"<tool_call>oops</tool_call>{PARIS_HERMES}",
        "<tool_call>oops</tool_call>",
        [PARIS],
    ),
    ("llama3", ' {"name": "weather", "parameters": {"city": "Paris"}}', "", [PARIS]),
    ("llama3", '{"type": "function", "name": "now", "parameters": {}}', "", [NOW]),
    ("llama3", f'Hm.<|python_tag|>{PARIS_JSON}; {{"name": "now"}}', "Hm.", [PARIS, NOW]),
    ("llama3", f'{PARIS_JSON}\n{{"sky": 1}}', '{"sky": 1}', [PARIS]),
    ("mistral", f'[TOOL_CALLS] [{PARIS_JSON[:-1]}, "id": "a"}}, {PARIS_JSON}]', "", [PARIS] * 2),
    ("mistral", "So[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}", "So", [NOW] * 2),
    ("qwen3_coder", f"Look.\n\n{xml(city='Paris')}\n{xml(city='Paris')}", "Look.", [PARIS] * 2),
    ("qwen3_coder", f"{PARIS_XML}\n</tool_call>", "", [PARIS]),
    ("qwen3_coder", "<tool_call>\n<function=now>\n</function>\n</tool_call>", "", [NOW]),
    (
        "qwen3_coder",
        xml(city="12", days="12", exact="True", note="None", unit="1", other="[1]"),
        "",
        [
            (
                "weather",
                {"city": "12", "days": 12, "exact": True, "note": None, "unit": "1", "other": [1]},
            )
        ],
    ),
    (
        "qwen3_coder",
        xml(city="\n  two lines\n", days="many", note="None of it"),
        "",
        [("weather", {"city": "\n  two lines\n", "days": "many", "note": "None of it"})],
    ),
    (
        "qwen3_coder",
        xml(city="Paris", days=1).replace("\n</parameter>", ""),
        "",
        [("weather", {"city": "Paris", "days": 1})],
    ),
    *(
        ("qwen3_coder", xml(city=text, days=1), "", [("weather", {"city": text, "days": 1})])
        for text in TEXTS_WITH_TAGS
    ),
    *(
        ("qwen3_coder", xml(tags=literal), "", [("weather", {"tags": value})])
        for literal, value in [
            (repr(PYTHON_VALUE), PYTHON_VALUE),
            ("[{'a': true, \"b\": (1, 2,),}, 'a\\d\n']", [{"a": True, "b": [1, 2]}, "a\\d\n"]),
            ("['open]", "['open]"),
            ("[len('a')]", "[len('a')]"),
        ]
    ),
    ("qwen3_coder", xml(city="Paris").replace("</function>\n", "") * 2, "", [PARIS] * 2),
    ("qwen3_coder", xml(city="['a']"), "", [("weather", {"city": "['a']"})]),
    ("qwen3_coder", xml(days="", city="", note=""), "", [("weather", {"city": "", "note": ""})]),
    ("qwen3_coder", xml("find", rows="", by=""), "", [("find", {"rows": [], "by": None})]),
    *(
        ("qwen3_coder", output, "", [("weather", {"city": "", "note": ""})])
        for end in ("</parameter>\n", "\n</parameter>\n", "\n")
        for output in [xml(city="", note="").replace("\n\n</parameter>\n", end)]
    ),
    (
        "qwen3_coder",
        xml("find", id="7", page="7", by="{'a': None}"),
        "",
        [("find", {"id": "7", "page": 7, "by": {"a": None}})],
    ),
    *(
        (name, choose_syntax(name, source).write("weather", HARD), "", [("weather", HARD)])
        for name, source in [
            *((name, "") for name in ("hermes", "llama3", "mistral", "qwen3_coder")),
            ("mistral", "[ARGS]"),
        ]
    ),
]

NO_CALLS = [
    ("hermes", " Use <tool_call> tags, or <tool_c"),
    ("hermes", "\n"),
    ("hermes", 'Well\n<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>\n'),
    ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Par'),
    ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "a\nb"}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "now", "arguments": {"a": ' + "[" * 99 + "]" * 99 + "}}"),
    ("llama3", '{"name": "Ada", "parameters": {}}'),
    ("llama3", '{"name": "weather"}'),
    ("llama3", f"Write {PARIS_JSON} to call it."),
    ("llama3", "<|python_tag|>print(1)"),
    ("mistral", "[TOOL_CALLS] I cannot"),
    ("mistral", '[TOOL_CALLS][{"name": "weather", "argu'),
    ("qwen3_coder", "<function=other>\n</function>"),
    ("qwen3_coder", "<tool_call>\n<function=weather>\n<parameter=city>\nPar"),
    ("qwen3_coder", "<tool_call>\n<function=weather>\nParis\n</function>\n</tool_call>"),
]


def reply_format(name, **options):
    return ReplyFormat(syntax=choose_syntax(name, ""), functions=FUNCTIONS, **options)


def every_cut(output):
    return [list(output), *([output[:at], output[at:]] for at in range(len(output)))]


@pytest.mark.parametrize(("name", "output", "text", "calls"), GOOD)
def test_calls_are_the_same_at_every_cut(name, output, text, calls):
    whole = parse(reply_format(name), [output])
    assert (text_of(whole), calls_of(whole)) == (text, calls)
    for pieces in every_cut(output):
        assert parse(reply_format(name), pieces, streaming=True) == whole


@pytest.mark.parametrize(("name", "output"), NO_CALLS)
def test_what_does_not_parse_comes_back_as_text(name, output):
    for pieces in every_cut(output):
        assert parse(reply_format(name), pieces) == [TextDelta(output)]
        streamed = parse(reply_format(name), pieces, streaming=True)
        assert text_of(streamed) == output
        with pytest.raises(ValueError):  # A call that a stream saw begin must not look usable.
            json.loads(text_of(streamed, ToolArgumentsDelta).replace("NaN", "?"))


def test_damaged_output_never_fails_and_is_never_lost():
    rng = random.Random(0)
    for _ in range(1500):
        name, output, *_ = rng.choice(GOOD)
        start, other = rng.randrange(len(output)), rng.choice(GOOD)[1]
        patch = other[rng.randrange(len(other)) :][: rng.randrange(12)]
        output = output[:start] + patch + output[start + rng.choice([0, 1, 5, 999]) :]
        whole = parse(reply_format(name), [output])
        assert parse(reply_format(name), output) == whole
        calls = calls_of(whole)
        assert all(isinstance(arguments, dict) for _, arguments in calls)
        assert calls or text_of(whole) == output


@pytest.mark.parametrize("name", ["hermes", "llama3", "mistral", "qwen3_coder"])
def test_arguments_come_as_they_are_written(name):
    output = choose_syntax(name, "").write("weather", {"city": "Paris, France"})
    parser = reply_format(name).parser()
    parser.push(output.partition(", France")[0])
    assert parser.take() == [
        ToolCallStarted(0, "weather"),
        ToolArgumentsDelta(0, '{"city": "Paris'),
    ]


def test_without_parallel_calls_a_second_call_ends_the_reply():
    parser = reply_format("hermes", parallel=False).parser()
    parser.push(PARIS_HERMES + "\n<tool_call>\n")
    assert not parser.is_done
    parser.push(PARIS_JSON)
    assert parser.is_done
    parser.finish()
    events = parser.take()
    assert (text_of(events), calls_of(events)) == ("", [PARIS])


def test_a_typed_answer_may_quote_a_call():
    output = json.dumps({"how": "<function=now></function>"})
    assert parse(reply_format("qwen3_coder", text_or_calls=True), output) == [TextDelta(output)]


@pytest.mark.parametrize(
    ("state", "output", "reasoning", "text"),
    [
        ("possible", "\n<think>\nOne.\n\nTwo.\n</think>\n\nHi\n", "One.\n\nTwo.", "Hi\n"),
        ("possible", "<think>\n\n</think>\n\nHi", "", "Hi"),
        ("possible", " Say <think>a</think>", "", " Say <think>a</think>"),
        ("possible", "<thin", "", "<thin"),
        ("possible", "<think>Cut </thi", "Cut </thi", ""),
        ("begun", " so</think>Hi</think>", " so", "Hi</think>"),
        ("begun", "<think>\nAgain</think> Hi", "Again", "Hi"),
        ("begun", f"Maybe {PARIS_HERMES}</think>No", f"Maybe {PARIS_HERMES}", "No"),
    ],
)
def test_reasoning_is_the_same_at_every_cut(state, output, reasoning, text):
    for pieces in every_cut(output):
        reply = reply_format("hermes", reasoning=state, reports_reasoning=True)
        events = parse(reply, pieces, streaming=True)
        assert (text_of(events, ReasoningDelta), text_of(events)) == (reasoning, text)
        assert not calls_of(events)
        assert parse(reply_format("hermes", reasoning=state), pieces) == [TextDelta(output)]


@pytest.mark.parametrize(
    ("name", "call"), [("hermes", PARIS_HERMES), ("qwen3_coder", xml(city="Paris"))]
)
@pytest.mark.parametrize(
    ("thought", "rest", "calls"),
    [
        ("Look.", "\n\nCALL\nCALL\n", 2),
        ("Use <tool_call>, as in CALL or so.", "\nCALL", 1),
        ("Try CALL", "</think>CALL", 1),
        ("Try CALL or not", "", 0),
        ("Try CALL<tool_call>", "", 0),
    ],
)
def test_calls_in_open_reasoning_count_only_at_the_end_of_the_reply(
    name, call, thought, rest, calls
):
    thought, rest = thought.replace("CALL", call), rest.replace("CALL", call)
    reply = reply_format(name, reasoning="begun", reports_reasoning=True)
    for pieces in every_cut(thought + rest):
        events = parse(reply, pieces, streaming=True)
        assert (text_of(events, ReasoningDelta), text_of(events)) == (thought, "")
        assert calls_of(events) == [PARIS] * calls
    unsplit = parse(reply_format(name, reasoning="begun"), thought + rest)
    assert calls_of(unsplit) == [PARIS] * calls


@pytest.mark.parametrize(("state", "head"), [("begun", "Hm.</think>\n"), ("none", "")])
def test_a_closing_tag_that_begins_the_answer_is_dropped(state, head):
    reply = ReplyFormat(reasoning=state, reports_reasoning=True)
    for pieces in every_cut(f"{head}</think>\n\nHi"):
        assert text_of(parse(reply, pieces)) == "Hi"


@pytest.mark.parametrize(
    ("name", "head", "unit"),
    [
        ("hermes", "", " "),
        ("hermes", "", "<tool_call>"),
        ("hermes", "", '<tool_call>{"name": "now", "arguments": {"a": "'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": [', '"x\\n", '),
        ("llama3", '{"parameters": {"a": "', "word "),
        ("mistral", "[TOOL_CALLS]", "x"),
        ("qwen3_coder", "<function=weather><parameter=city>", "\n</param"),
        ("qwen3_coder", "<function=weather><parameter=tags>[", "1, "),
    ],
)
def test_the_work_for_a_token_does_not_grow(name, head, unit):
    """Counts the calls that are made, and the text that the scanner keeps to read again."""
    parser, counts = reply_format(name).parser(), []
    parser.push(head)
    for _ in range(2):
        calls = []
        for _ in range(600):
            parser.push(unit)
        gc.disable()  # The finalizers of other tests' garbage would be counted too.
        sys.setprofile(lambda *_, calls=calls: calls.append(None))
        for _ in range(6):
            parser.push(unit)
        sys.setprofile(None)
        gc.enable()
        counts.append(len(calls))
        assert len(parser._scanner._text) <= 2 * len(unit)
    assert counts[0] == counts[1]


def test_a_start_imports_no_parser():
    script = "import sys, server.http.app, server.frontend.text.tokenizer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "server.frontend.text.rendering" in modules
    assert not [name for name in ("frontend.parsers", "escaping") if name in modules]
