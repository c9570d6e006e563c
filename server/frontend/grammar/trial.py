"""Tries each new grammar in a resource-limited fork, for `Compiler`.

The trial is needed because llguidance cannot be interrupted, and a stack overflow in it kills the
process. A fork inherits every lock that another thread holds, and llguidance takes locks without
the GIL. So the trials are forked from runner processes that never have a second thread.
"""

import os
import resource
import signal
import socket
import time
from functools import partial
from pathlib import Path
from typing import Literal

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct, msgpack

from server.framing import frame, read_frame
from server.frontend.grammar import limits
from server.frontend.grammar.constraint import Constraint
from server.frontend.grammar.fork import detach_from_parent, run_in_fork
from server.frontend.grammar.translate import translate

STACK_BYTES = 8 * 2**20
_STALLED_S = 20  # of real time, for a trial that is stopped or stuck in the kernel
_REFUSAL_CHARS = 1000


class TrialResult(Struct, frozen=True):
    outcome: Literal["passed", "refused", "stalled"]
    text: str = ""  # the translated grammar, or the reason for refusing it
    build_s: float = 0.0  # the CPU time that one matcher takes to build


class TrialRunner:
    """A process that runs one trial at a time. Create it before any thread uses llguidance."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            self._pid = os.fork()
            if self._pid == 0:
                try:
                    detach_from_parent(child_socket.fileno())
                    _serve_trials(socket.socket(fileno=1), tokenizer)
                finally:
                    os._exit(0)
        self._socket.settimeout(_STALLED_S + 5)
        self._inbox = self._socket.makefile("rb")

    def run(self, constraint: Constraint) -> TrialResult:
        """Try a grammar. Raise `OSError` if the runner itself has ended or does not answer."""
        self._socket.sendall(frame(constraint))
        return msgpack.decode(read_frame(self._inbox), type=TrialResult)

    def close(self) -> None:
        self._inbox.close()
        self._socket.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def build_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def error_message(failed: LLMatcher) -> str:
    return failed.get_error().partition("<non-verbose/>")[0].strip()[:_REFUSAL_CHARS]


def _serve_trials(parent: socket.socket, tokenizer: LLTokenizer) -> None:
    inbox = parent.makefile("rb")
    while True:
        constraint = msgpack.decode(read_frame(inbox), type=Constraint)
        parent.sendall(frame(_try_in_fork(constraint, tokenizer)))


def _try_in_fork(constraint: Constraint, tokenizer: LLTokenizer) -> TrialResult:
    try:
        status, output = run_in_fork(partial(_trial, constraint, tokenizer), _STALLED_S)
    except OSError:  # It has timed out, or could not be forked.
        return TrialResult("stalled")
    if status == -signal.SIGVTALRM:
        reason = f"it takes more than the limit of {limits.COMPILE_SECONDS} s to compile"
    elif status < 0:
        reason = (
            "it is nested too deeply, or takes more than the limit of "
            f"{limits.COMPILE_MEMORY_BYTES:,} bytes to compile"
        )
    elif status:
        reason = output.decode()[:_REFUSAL_CHARS]
    else:
        return msgpack.decode(output, type=TrialResult)
    return TrialResult("refused", reason)


def _trial(constraint: Constraint, tokenizer: LLTokenizer) -> bytes:
    # Count only user time. When memory is short, the kernel can spend seconds on a fork's page
    # faults, and the grammar is not to blame for those.
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_VIRTUAL, limits.COMPILE_SECONDS)
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    _set_limit(resource.RLIMIT_DATA, in_use + limits.COMPILE_MEMORY_BYTES)
    _set_limit(resource.RLIMIT_STACK, STACK_BYTES)
    _set_limit(resource.RLIMIT_CORE, 0)
    try:
        grammar = translate(constraint, tokenizer)
    except (RecursionError, MemoryError):
        os.abort()  # Fail as llguidance does, so that the client gets the same message.
    started = time.thread_time()
    matcher = build_matcher(tokenizer, grammar)
    build_s = time.thread_time() - started
    matcher.compute_bitmask()  # This reveals late errors.
    if matcher.is_error():
        raise ValueError(error_message(matcher))
    return msgpack.encode(TrialResult("passed", grammar, build_s))


def _set_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)
