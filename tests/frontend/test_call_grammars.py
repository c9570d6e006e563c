"""Whatever a grammar for calls lets a model write, the parser reads as calls that fit."""

import random
import re

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from server.frontend.errors import InvalidRequestError
from server.frontend.events import ReasoningDelta
from server.frontend.grammar.constraint import Constraint, json_schema
from server.frontend.grammar.translate import translate
from server.frontend.parsers.plan import plan_reply
from server.frontend.request import Chat, NamedTool
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.options import ChatOptions
from tests.support.parsing import calls_of, parse, text_of

PLACE = {
    "type": "object",
    "properties": {"x": {"type": "integer"}, "near": {"$ref": "#/$defs/Place"}},
    "additionalProperties": False,
}
PROPERTIES = {
    "city": {"type": "string"},
    "unit": {"type": "string", "enum": ["c", "1", "null"]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "days": {"type": "integer", "minimum": 1, "maximum": 7},
    "exact": {"type": "boolean"},
    "place": {"$ref": "#/$defs/Place"},
}
WEATHER = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]}
SCHEMAS = {"weather": WEATHER | {"$defs": {"Place": PLACE}}, "now": {"maxProperties": 0}}
TOOLS = [
    {"function": {"name": "weather", "parameters": SCHEMAS["weather"], "strict": True}},
    {"function": {"name": "now", "strict": True}},
]
ANSWER = json_schema({"type": "object", "required": ["sky"]}, "response_format")
GOOD, BAD = {"city": "Paris", "unit": "c", "days": 2, "place": {"x": 1}}, {"city": "Paris"}
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
SIGNS = ["<tool_call>", "<function=", "ipython", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]"]

each_syntax = pytest.mark.parametrize("sign", SIGNS)


@pytest.fixture(scope="module", params=["add_special_tokens", "add_tokens", None])
def vocabulary(request):
    """Bytes, with the markers as special tokens, as ordinary added ones, or as no tokens at all."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: at for at, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["</s>"])
    if request.param:
        getattr(backend, request.param)([*MARKERS, "<think>", "</think>"])
    return backend, LLTokenizer(backend.to_str(), eos_token=256)


class Plan:
    def __init__(self, vocabulary, sign, *, answer=None, prompt="", parser=None, **chat):
        self.backend, tokenizer = vocabulary
        template = ChatTemplate(sign + "{{ tools | tojson }}", "test", {})
        chat = Chat([{"role": "user", "content": ""}], **{"tools": TOOLS} | chat)
        options = ChatOptions(reasoning_parser=parser)
        self.reply, constraint, _ = plan_reply(chat, prompt, answer, template, options)
        self.write = self.reply.syntax.write
        self.matcher = LLMatcher(tokenizer, translate(constraint, tokenizer), log_level=0)
        assert not self.matcher.is_error(), self.matcher.get_error()

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        return matcher.consume_tokens(self.backend.encode(text).ids) and matcher.is_accepting()

    def sample(self, rng):
        """A random reply, steered towards its end."""
        matcher, tokens = self.matcher.deep_copy(), []
        while not matcher.is_stopped():
            bits = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            allowed = bits.nonzero()[0].tolist()
            token = rng.choice(allowed)
            if len(allowed) > 100 and rng.random() < 0.3:  # in a string
                ends = [self.backend.encode(end).ids for end in ("\n</parameter>", '"')]
                end = next(
                    (ids for ids in ends if matcher.validate_tokens(ids) == len(ids)), [token]
                )
            else:
                end = [token]
            assert matcher.consume_tokens(end), matcher.get_error()
            tokens += end
        return self.backend.decode(tokens, skip_special_tokens=False).removesuffix("</s>")


@each_syntax
def test_forced_calls_fit_their_schemas(vocabulary, sign):
    rng = random.Random(0)
    for choice in ("required", NamedTool("weather")):
        plan = Plan(vocabulary, sign, tool_choice=choice)
        for _ in range(6):
            events = parse(plan.reply, [output := plan.sample(rng)])
            calls = calls_of(events)
            assert calls and not text_of(events), output
            assert choice == "required" or [name for name, _ in calls] == ["weather"]
            for name, arguments in calls:
                jsonschema.validate(arguments, SCHEMAS[name])
        assert plan.allows(plan.write("weather", GOOD))
        assert not plan.allows("Hello")


@each_syntax
def test_a_forced_call_adds_no_key_to_an_inner_object(vocabulary, sign):
    def allows(inner, value):
        definitions = {"X": {"type": "object", "properties": {"x": {"type": "integer"}}}}
        parameters = {"properties": {"a": inner}, "$defs": definitions}
        tools = [{"function": {"name": "f", "parameters": parameters}}]
        plan = Plan(vocabulary, sign, tools=tools, tool_choice="required")
        assert "additionalProperties" not in definitions["X"]  # the template shows the same tool
        return plan.allows(plan.write("f", {"a": value}))

    x, both = {"$ref": "#/$defs/X"}, {"x": 1, "y": 2}
    optional = {"anyOf": [{"type": "array", "items": x}, {"type": "null"}]}
    assert allows(optional, [{"x": 1}])
    assert not allows(optional, [both])
    assert allows({"type": "object", "properties": {}}, both)
    assert allows({"allOf": [x, {"properties": {"y": {}}}]}, both)
    assert allows(x | {"required": ["x", "y"]}, both)


@each_syntax
def test_a_strict_tool_leaves_the_model_free_to_answer(vocabulary, sign):
    plan = Plan(vocabulary, sign, tools=[TOOLS[0], {"function": {"name": "free"}}])
    for text in (
        "",
        "Is a < b? [Yes]",
        plan.write("weather", GOOD),
        plan.write("free", {"a": "b"}),
    ):
        assert plan.allows(text), text
    assert sign == "ipython" or plan.allows("Looking.\n" + plan.write("weather", GOOD))
    assert not plan.allows(plan.write("weather", BAD))
    assert not plan.allows(plan.write("other", {}))


@each_syntax
def test_with_a_format_the_reply_is_calls_or_fits_it(vocabulary, sign):
    plan = Plan(vocabulary, sign, answer=ANSWER)
    assert plan.allows('{"sky": 1}')
    assert plan.allows(plan.write("weather", GOOD))
    assert not plan.allows("Sunny")
    with pytest.raises(InvalidRequestError, match="cannot be used with tools"):
        Plan(vocabulary, sign, answer=Constraint("regex", "a", "regex"))


def test_a_grammar_begins_once_the_reasoning_ends(vocabulary):
    forced = {"tool_choice": "required", "parser": "qwen3"}
    plan = Plan(vocabulary, "<think>", **forced)
    call = plan.write("now", {})
    thought = f"Hm.\n</think>\n\n{call}"
    assert plan.allows(call) and plan.allows(f"<think>{thought}")
    plan = Plan(vocabulary, "<think>", prompt="<think>\n", **forced)
    assert plan.allows(thought) and not plan.allows(call)
    events = parse(plan.reply, thought)
    assert (text_of(events, ReasoningDelta), calls_of(events)) == ("Hm.", [("now", {})])
    plan = Plan(vocabulary, "<think>", prompt="<think></think>\n", **forced)
    assert not plan.allows(f"<think>{thought}")
    assert Plan(vocabulary, "<think>", parser="none").allows(
        f"<think>{thought}"
    )  # strict, with no parser


@pytest.mark.parametrize("sign", ["<tool_call>", "<function="])
def test_a_strict_tool_may_be_called_before_the_reasoning_ends(vocabulary, sign):
    plan = Plan(vocabulary, f"<think>{sign}", prompt="<think>\n")
    for head in ("Hm.\n", "Hm.\n</think>\n\n", "</think>So\n"):
        assert plan.allows(head + plan.write("weather", GOOD))
        assert not plan.allows(head + plan.write("weather", BAD))
    assert plan.allows("Hm.</think>Hi")


def test_a_strict_xml_value_may_be_empty_or_hold_a_closing_tag(vocabulary):
    plan = Plan(vocabulary, "<function=")
    assert plan.allows(plan.write("weather", GOOD | {"city": "a<parameter=a>b</parameter>\nc"}))
    assert plan.allows(plan.write("weather", GOOD).replace("Paris\n", ""))
    assert not plan.allows(plan.write("weather", GOOD | {"city": "a</parameter></function>"}))


@each_syntax
def test_a_forced_call_takes_its_types_from_the_branches(vocabulary, sign):
    branches = [
        {"properties": {key: {"type": kind}}, "required": [key], "additionalProperties": False}
        for key, kind in [("id", "string"), ("page", "integer")]
    ]
    tools = [{"function": {"name": "f", "parameters": {"oneOf": branches}}}]
    plan = Plan(vocabulary, sign, tools=tools, tool_choice="required")
    assert plan.allows(plan.write("f", {"id": "7"})) and plan.allows(plan.write("f", {"page": 7}))
    assert not plan.allows(plan.write("f", {"page": "x"}))


@pytest.mark.parametrize("sign", SIGNS[:3])
@pytest.mark.parametrize(
    ("schema", "value", "named"),
    [
        ({"type": "array", "uniqueItems": True}, [1], "uniqueItems"),
        ({"type": "array", "items": {"type": "string", "pattern": "^(?!x)"}}, ["a"], "look-around"),
        ({"type": "array", "items": {"type": "string", "format": "path"}}, ["a"], "path"),
        ({"type": "array", "items": {"$ref": "other.json"}}, [1], "other.json"),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, {"a": 1}, "propertyNames"),
        ({"type": "object", "not": {"required": ["b"]}}, {"a": 1}, "not"),
        (
            {"type": "object", "properties": {"a": {}}, "minProperties": 1, "maxProperties": 3},
            {"a": 1},
            "Properties",
        ),
        (
            {"type": "object", "patternProperties": {"(?=a)": {}}, "additionalProperties": False},
            {"a": 1},
            "look-around",
        ),
    ],
)
@pytest.mark.parametrize("vocabulary", [None], indirect=True)
def test_only_a_strict_tool_is_refused_for_what_no_grammar_has(
    vocabulary, sign, schema, value, named
):
    function = {"name": "f", "parameters": {"properties": {"pattern": schema}}}
    plan = Plan(vocabulary, sign, tools=[{"function": function}], tool_choice="required")
    assert plan.allows(plan.write("f", {"pattern": value}))
    assert not plan.allows(plan.write("f", {"pattern": 1}))
    with pytest.raises(AssertionError, match=named):
        Plan(vocabulary, sign, tools=[{"function": function | {"strict": True}}])


EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?  // with a comment
?edit: ("+" | "-") /(.*)/ LF -> line
    | "@" "a".."z" INT LF
%import common (LF, INT)
"""
NESTED = r"""
start: "(" start* ")" | ESCAPED_STRING
%import common.ESCAPED_STRING
%import common.WS
%ignore WS
"""


def custom_plan(vocabulary, sign, kind, source, **chat):
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}}
    tools = [{"function": {"name": "edit", "parameters": parameters}}, TOOLS[0]]
    grammars = {"edit": Constraint(kind, source, "tools")}
    return Plan(vocabulary, sign, tools=tools, tool_grammars=grammars, **chat)


@each_syntax
@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        (
            "lark",
            EDITS,
            ['BEGIN\n+a "é" \\n\t</a>\n@b12\nEND', "BEGIN\n-\nEND\n"],
            ["BEGIN\na\nEND"],
        ),
        ("lark", "start: CODE\nCODE: /[\\s\\S]+/", ['say("a")\n\x01\n'], []),
        ("lark", NESTED, ['("a\\""\n\t())'], ["(()", "(a)"]),
        ("regex", r'^\d+"(?s:.)[^a].$', ['1"\n\\"'], ['1"\n\\\n', '1"\na"']),
    ],
)
@pytest.mark.parametrize("vocabulary", ["add_special_tokens"], indirect=True)
def test_a_custom_tools_input_follows_its_grammar(vocabulary, sign, kind, source, good, bad):
    plan = custom_plan(vocabulary, sign, kind, source)
    for text in good:
        assert plan.allows(output := plan.write("edit", {"input": text})), text
        assert calls_of(parse(plan.reply, output)) == [("edit", {"input": text})]
    assert not any(plan.allows(plan.write("edit", {"input": text})) for text in bad)
    assert plan.allows("Hello") and plan.allows(plan.write("weather", GOOD))


@each_syntax
def test_a_forced_custom_tool_gets_only_inputs_that_match(vocabulary, sign):
    pattern, rng = r"[\t-#\\]{1,4}x?\s", random.Random(0)
    plan = custom_plan(vocabulary, sign, "regex", pattern, tool_choice=NamedTool("edit"))
    for _ in range(5):
        ((_, arguments),) = calls_of(parse(plan.reply, [plan.sample(rng)]))
        assert re.fullmatch(pattern, arguments["input"])


@pytest.mark.parametrize(
    ("source", "message"),
    [("start: %json {}", "%json"), ('a: "a"', "named start"), ("start: b", "named b")],
)
def test_a_bad_grammar_in_a_custom_tool_is_refused(vocabulary, source, message):
    with pytest.raises(ValueError, match=message):
        custom_plan(vocabulary, "", "lark", source)
