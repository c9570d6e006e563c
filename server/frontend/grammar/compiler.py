"""Compiles constraints in the grammar process, each after a trial in a resource-limited fork.

The trial is needed because llguidance cannot be interrupted, and a stack overflow in it kills the
process.
"""

import os
import resource
import signal
import threading
from collections import OrderedDict
from functools import partial
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from server.frontend.grammar import limits
from server.frontend.grammar.constraint import Constraint
from server.frontend.grammar.fork import run_in_fork
from server.frontend.grammar.messages import Vocabulary
from server.frontend.grammar.translate import translate

_CACHED_GRAMMARS = 64
_REFUSAL_CHARS = 1000


class GrammarError(Exception):
    """The grammar cannot be used. The message tells the client why."""


class Compiler:
    """A thread-safe compiler with an LRU cache. Its matchers are shared, so copy one to use it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        source, ends = vocabulary.tokenizer_json, vocabulary.end_token_ids
        try:
            self.tokenizer = LLTokenizer(source, n_vocab=vocabulary.size, eos_token=ends)
        except ValueError as error:
            raise GrammarError(f"this model's tokenizer is not supported: {error}") from None
        self._cache: OrderedDict[Constraint, LLMatcher] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def cached(self, constraint: Constraint) -> LLMatcher | None:
        with self._lock:
            if (matcher := self._cache.get(constraint)) is not None:
                self._cache.move_to_end(constraint)
            return matcher

    def compile(self, constraint: Constraint) -> LLMatcher:
        if (matcher := self.cached(constraint)) is None:
            matcher = self._build(self._try_in_fork(constraint))
            with self._lock:
                self._cache[constraint] = matcher
                if len(self._cache) > _CACHED_GRAMMARS:
                    self._cache.popitem(last=False)
        return matcher

    def evict(self, matcher: LLMatcher) -> None:
        """Evict a matcher whose copy has failed: copies share a lexer, which may stay broken."""
        with self._lock:
            for constraint in [key for key, value in self._cache.items() if value is matcher]:
                del self._cache[constraint]

    def _build(self, grammar: str) -> LLMatcher:
        quiet = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=quiet)
        first = matcher.deep_copy()
        first.compute_bitmask()  # This reveals late errors, and warms up the first step.
        if first.is_error():
            raise GrammarError(error_message(first))
        return matcher

    def _try_in_fork(self, constraint: Constraint) -> str:
        """Return the translated grammar if it compiles within the limits."""
        status, output = run_in_fork(partial(self._trial, constraint))
        if status == -signal.SIGALRM:
            raise GrammarError(
                f"it takes more than the limit of {limits.COMPILE_SECONDS} s to compile"
            )
        if status < 0:
            raise GrammarError(
                "it is nested too deeply, or takes more than the limit of "
                f"{limits.COMPILE_MEMORY_BYTES:,} bytes to compile"
            )
        if status:
            raise GrammarError(output.decode()[:_REFUSAL_CHARS])
        return output.decode()

    def _trial(self, constraint: Constraint) -> bytes:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, limits.COMPILE_SECONDS)
        _limit_memory()
        try:
            self._build(grammar := translate(constraint, self.tokenizer))
        except (RecursionError, MemoryError):
            os.abort()  # Fail as llguidance does, so that the client gets the same message.
        return grammar.encode()


def error_message(failed: LLMatcher) -> str:
    return failed.get_error().partition("<non-verbose/>")[0].strip()[:_REFUSAL_CHARS]


def _limit_memory() -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limit = in_use + limits.COMPILE_MEMORY_BYTES
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
