"""What each kind of constraint accepts and refuses, on SmolLM2's vocabulary."""

import json
import os
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLParserLimits
from msgspec.structs import replace

from server.frontend.grammar import limits, trial
from server.frontend.grammar.compiler import Compiler, GrammarError, TrialStalledError
from server.frontend.grammar.constraint import Constraint, json_object, json_schema
from server.frontend.grammar.matcher import SequenceMatcher
from server.frontend.grammar.messages import Vocabulary
from server.frontend.text.tokenizer import load_tokenizer
from tests.support.grammars import ebnf

END, TOKEN = 2, "<file_sep>"  # a special token of this vocabulary
OBJECT = json_object("key")
NUMBER = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def regex(source):
    return Constraint("regex", source, "key")


def call(marker):
    parts = (json_schema(NUMBER, "key"),)
    return Constraint("lark", "start: open @part0", "key", (("open", marker),), parts)


def thinking(constraint, end="</think>", start=None):
    return replace(constraint, reasoning_end=end, reasoning_start=start)


@pytest.fixture(scope="module")
def tokenizer(smollm2_folder):
    return load_tokenizer(smollm2_folder, smollm2_folder, None)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    with closing(Compiler(Vocabulary(tokenizer.backend.to_str(), 49152 + 64, [END]))) as compiler:
        yield compiler


@pytest.fixture
def byte_vocabulary(tiny_folder):
    """For a test that patches the trials, and so needs a compiler that is forked afterwards."""
    return Vocabulary((tiny_folder / "tokenizer.json").read_text(), 320, [257])


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (OBJECT, ["{}", '{"a": [1, null]}', json.dumps({"a": {"b": 1}}, indent=4)], ["[]", "{"]),
        (OBJECT, ['{ "a" : 1 }'], ["{\n\n}", "{  }", "{\n" + " " * 21 + "}", "{} ", " {}"]),
        (json_schema(NUMBER, "key"), ['{"a":1}'], ["{}", '{"a":"1"}']),
        (json_schema("true", "key"), ["1", '"a"'], ["a", f'"{TOKEN}"']),
        (regex(r"^\d+/[\w-]é$"), ["12/-é"], ["٣/aé", "12/", "1/aéé"]),
        (regex("yes|no"), ["yes", "no"], ["", "yesno"]),
        (ebnf('root ::= word "x"\nword ::= [a-z]+'), ["abx", "xx"], ["x", "ab"]),
        (ebnf('root ::= "(" root ")" | "root" # root'), ["((root))"], ["(root", "the-root"]),
        (ebnf('root ::= "a" # one |\n  | start\nstart ::= "#" .'), ["a", "#\n", "#b"], ["#"]),
        (ebnf(r'root ::= "\u00e9\/\"" [\u0041-\u0043\-]'), ['é/"B', 'é/"-'], ['é/"D']),
        (call(TOKEN), [TOKEN + '{"a": 1}'], ['{"a": 1}', TOKEN + '{"a":  1}']),
        (call("<call>"), ['<call>{"a": 1}'], ["<call>{}"]),
        (thinking(OBJECT), ["Hm {.\n</think>\n\n{}", "</think>{}"], ["{}", "</think>a</think>{}"]),
        (thinking(regex("a+"), TOKEN), [f"Hm{TOKEN}\naa", f"{TOKEN}a"], ["aa", f"Hm{TOKEN}b"]),
        (thinking(OBJECT, start="<think>"), ["{}", '<think>a</think>{"a": 1}'], ["a</think>{}"]),
        (
            thinking(call("<call>"), start="<think>"),
            ['<think></think><call>{"a": 1}', '<call>{"a": 1}'],
            ["<think>"],
        ),
    ],
)
def test_a_grammar_accepts_its_language_and_no_more(compiler, tokenizer, constraint, good, bad):
    def accepts(text):
        tokens = [*tokenizer.encode(text, add_special_tokens=False), END]
        return compiler.compile(constraint).new_matcher().validate_tokens(tokens) == len(tokens)

    assert [text for text in good + bad if accepts(text)] == good


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (json_schema("{", "key"), "not valid JSON"),
        (json_schema("[]", "key"), "must be a JSON object"),
        (json_schema({"type": "text"}, "key"), "Invalid type"),
        (json_schema({"type": "array", "uniqueItems": True}, "key"), "uniqueItems"),
        (json_schema({"not": {}, "x-guidance": {"lenient": True}}, "key"), "not"),
        (json_schema({"type": "integer", "minimum": 2, "maximum": 1}, "key"), "Unsatisfiable"),
        (json_schema({"$ref": "#/$defs/none"}, "key"), "/\\$defs/none"),
        (json_schema('{"items":' * 100 + "{}" + "}" * 100, "key"), "limit of 100 levels"),
        (json_schema("[" * 10**5, "key"), "limit of 100 levels"),
        (regex("(a"), "unclosed group"),
        (regex("(?=a)a"), "look-around"),
        (ebnf('a ::= "a"'), "no rule named root"),
        (ebnf("root ::= missing"), "'missing' not found"),
        (ebnf("root ::= " + "(" * 10**4), "nested too deeply"),
    ],
)
def test_a_refusal_says_why(compiler, constraint, reason):
    with pytest.raises(GrammarError, match=reason):
        compiler.compile(constraint)


def test_a_stack_overflow_in_the_library_ends_only_the_trial(compiler):
    rules = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(45000))
    with pytest.raises(GrammarError, match="nested too deeply"):
        compiler.compile(Constraint("lark", f'start: r0\n{rules}r45000: "b"', "key"))


def test_a_slow_grammar_is_cut_off(byte_vocabulary, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.01)
    with (
        closing(Compiler(byte_vocabulary)) as compiler,
        pytest.raises(GrammarError, match=r"limit of 0\.01 s"),
    ):
        compiler.compile(ebnf("root ::= " + '"a" ' * 10**5))


def test_a_grammar_is_not_blamed_for_time_in_the_kernel(byte_vocabulary, monkeypatch):
    translate = trial.translate

    def translate_after_system_calls(*inputs):
        while os.times().system < 0.4:
            os.urandom(2**20)
        return translate(*inputs)

    monkeypatch.setattr(limits, "COMPILE_SECONDS", 0.2)
    monkeypatch.setattr(trial, "translate", translate_after_system_calls)
    with closing(Compiler(byte_vocabulary)) as compiler:
        assert not compiler.compile(regex("a")).new_matcher().is_error()


def test_a_trial_inherits_no_lock_from_the_compiling_threads(byte_vocabulary, monkeypatch):
    lock, translate = threading.Lock(), trial.translate
    monkeypatch.setattr(trial, "translate", lambda *inputs: lock.acquire() and translate(*inputs))
    with closing(Compiler(byte_vocabulary)) as compiler, lock, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(compiler.compile, [regex(f"a{{{count}}}") for count in range(1, 9)]))


def test_a_stopped_trial_is_killed_and_its_grammar_is_not_blamed(byte_vocabulary, monkeypatch):
    monkeypatch.setattr(trial, "_STALLED_S", 0.1)
    monkeypatch.setattr(trial, "translate", lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    with closing(Compiler(byte_vocabulary)) as compiler, pytest.raises(TrialStalledError):
        compiler.compile(regex("a"))


def test_only_a_run_of_slow_masks_ends_a_reply(compiler, monkeypatch):
    match = SequenceMatcher(compiler.compile(Constraint("regex", "a+", "regex")))

    def mask_in(seconds):
        clock = SimpleNamespace(thread_time=iter([0, seconds]).__next__)
        monkeypatch.setattr("server.frontend.grammar.matcher.time", clock)
        return match.next_masks([], [])

    assert all(map(mask_in, [0.9, *[0.001] * 20, 0.9]))
    with pytest.raises(GrammarError, match="limit of 50 ms a token"):
        mask_in(0.3)


def test_a_grammar_is_tried_once(compiler):
    assert compiler.compile_if_quick(regex("once")) is None
    compiler.compile(regex("once"))
    assert compiler.compile_if_quick(regex("once"))


def test_slow_matchers_are_built_before_the_first_step_and_within_the_limit(compiler, monkeypatch):
    monkeypatch.setattr(limits, "MASK_MILLISECONDS", 0)
    grammar = compiler.compile(regex("slow"), 2)
    assert compiler.compile_if_quick(regex("slow")) is None
    monkeypatch.setattr("server.frontend.grammar.compiler.build_matcher", None)
    assert grammar.new_matcher() is not grammar.new_matcher()
    with pytest.raises(GrammarError, match="each of 1000000000 sequences"):
        compiler.compile(regex("slow"), 10**9)


@pytest.fixture
def small_lexers(monkeypatch):
    """Lower the limit on a lexer's states, which takes a second to reach. List the matchers."""
    built = []

    def build(tokenizer, grammar):
        few_states = LLParserLimits(max_lexer_states=20_000)
        built.append(LLMatcher(tokenizer, grammar, log_level=0, limits=few_states))
        return built[-1]

    monkeypatch.setattr("server.frontend.grammar.compiler.build_matcher", build)
    return built


@pytest.mark.parametrize(("sequences", "steps", "draft"), [(8, 3, 0), (1, 20, 0), (1, 8, 3)])
def test_no_other_sequence_earlier_mask_or_draft_uses_up_a_lexer(
    compiler, tokenizer, small_lexers, sequences, steps, draft
):
    grammar = compiler.compile(regex(r"[a-z ]*[aeiou][a-z ]{30}\."))
    words, rng = tokenizer.encode("the quick brown fox jumps over a lazy dog"), random.Random(0)
    matchers = [SequenceMatcher(grammar) for _ in range(sequences)]
    for _ in range(steps):
        for matcher in matchers:
            assert matcher.next_masks([rng.choice(words)], rng.sample(words, draft))
    assert len(small_lexers) == 8 if sequences == 8 else len(small_lexers) > 1


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs/reference/structured-output.md").read_text()
    stated = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+) \|", page)]
    assert stated == [value for name, value in vars(limits).items() if name.isupper()]
