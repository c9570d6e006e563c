"""Compiles and caches constraints in the grammar process, and gives each sequence a matcher."""

import threading
from collections import OrderedDict
from queue import SimpleQueue

from llguidance import LLMatcher, LLTokenizer

from server.frontend.grammar import limits
from server.frontend.grammar.constraint import Constraint
from server.frontend.grammar.messages import Vocabulary
from server.frontend.grammar.trial import TrialResult, TrialRunner, build_matcher

CONCURRENT_TRIALS = 4  # so that a slow grammar does not delay a quick one
_CACHED_GRAMMARS = 64


class GrammarError(Exception):
    """The grammar cannot be used. The message tells the client why."""


class TrialStalledError(Exception):
    """The trial made no progress and was killed, which says nothing about the grammar."""


class CompiledGrammar:
    """The source of one request's matchers.

    Every matcher is built anew. Copies of a matcher would share a lexer and its limits, so one
    sequence could then make another fail.
    """

    def __init__(self, tokenizer: LLTokenizer, grammar: str, prebuilt: int = 0) -> None:
        self._tokenizer, self._grammar = tokenizer, grammar
        self._unused = [build_matcher(tokenizer, grammar) for _ in range(prebuilt)]

    def new_matcher(self) -> LLMatcher:
        return self._unused.pop() if self._unused else build_matcher(self._tokenizer, self._grammar)


class Compiler:
    """A thread-safe compiler with an LRU cache. It forks, so create it before any thread."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        source, ends = vocabulary.tokenizer_json, vocabulary.end_token_ids
        try:
            self._tokenizer = LLTokenizer(source, n_vocab=vocabulary.size, eos_token=ends)
        except ValueError as error:
            raise GrammarError(f"this model's tokenizer is not supported: {error}") from None
        self._idle_runners: SimpleQueue[TrialRunner] = SimpleQueue()
        for _ in range(CONCURRENT_TRIALS):
            self._idle_runners.put(TrialRunner(self._tokenizer))
        self._cache: OrderedDict[Constraint, TrialResult] = OrderedDict()  # oldest use first
        self._lock = threading.Lock()

    def compile_if_quick(self, constraint: Constraint) -> CompiledGrammar | None:
        """Return None if the grammar needs a trial, or matchers that are built in advance."""
        if (trial := self._cached(constraint)) is None or _is_slow_to_build(trial):
            return None
        return CompiledGrammar(self._tokenizer, trial.text)

    def compile(self, constraint: Constraint, sequences: int = 1) -> CompiledGrammar:
        """Compile a grammar for that many sequences. Raise `OSError` if a runner is lost."""
        trial = self._cached(constraint) or self._run_trial(constraint)
        prebuilt = sequences if _is_slow_to_build(trial) else 0
        if prebuilt * trial.build_s > limits.COMPILE_SECONDS:
            raise GrammarError(
                f"it takes more than the limit of {limits.COMPILE_SECONDS} s to compile once for "
                f"each of {sequences} sequences. Split the request."
            )
        return CompiledGrammar(self._tokenizer, trial.text, prebuilt)

    def close(self) -> None:
        while not self._idle_runners.empty():
            self._idle_runners.get().close()

    def _cached(self, constraint: Constraint) -> TrialResult | None:
        with self._lock:
            if (trial := self._cache.get(constraint)) is not None:
                self._cache.move_to_end(constraint)
            return trial

    def _run_trial(self, constraint: Constraint) -> TrialResult:
        runner = self._idle_runners.get()
        trial = runner.run(constraint)
        self._idle_runners.put(runner)
        if trial.outcome != "passed":
            raise GrammarError(trial.text) if trial.outcome == "refused" else TrialStalledError
        with self._lock:
            self._cache[constraint] = trial
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return trial


def _is_slow_to_build(trial: TrialResult) -> bool:
    """Return True if building a matcher during a step would hold it up for longer than a mask."""
    return trial.build_s > limits.MASK_MILLISECONDS / 1000
