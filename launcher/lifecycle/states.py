"""A model's states, what each allows, and the events that lead from one to another."""

import asyncio
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from server.frontend.lifecycle import Admission, ModelStatus, PublicState


class State(Enum):
    STARTING = auto()
    SERVING = auto()
    UPDATING = auto()  # running requests finish, then the weights are replaced
    FALLING_ASLEEP = auto()  # running requests finish, before the model is released
    ASLEEP = auto()
    WAKING = auto()
    # Only a model that is loaded on demand comes to these four.
    YIELDING = auto()  # admitted requests finish, to make room for another model
    UNLOADED = auto()  # a request is held, and starts the load
    LOADING = auto()
    LOAD_FAILED = auto()
    # A drain lets an operation that has begun go on, since accepted requests may wait for it.
    DRAINING = auto()
    DRAINING_UPDATING = auto()
    DRAINING_FALLING_ASLEEP = auto()
    DRAINING_ASLEEP = auto()
    DRAINING_WAKING = auto()
    DRAINING_YIELDING = auto()
    DRAINING_UNLOADED = auto()
    DRAINING_LOADING = auto()
    DRAINING_LOAD_FAILED = auto()
    STOPPED = auto()
    FAILED = auto()
    HUNG = auto()


class Event(Enum):
    VERIFIED = auto()  # a start, update, restore, wake or load left verified weights in the ranks
    UPDATE = auto()
    SLEEP = auto()
    WAKE = auto()
    OFFER = auto()  # the model may be loaded when a request asks for it
    LOAD = auto()
    YIELD = auto()
    UNLOAD = auto()
    ENGINE_IDLE = auto()  # the last running request has finished
    GAVE_UP = auto()  # the operation failed, and left the ranks as it found them
    DRAIN = auto()
    STOP = auto()
    FAIL = auto()
    HANG = auto()


class Row(NamedTuple):
    public: PublicState  # what the probes and /startup say
    status: ModelStatus  # what /v1/models says
    requests: Admission  # a request that asks for the model
    sequences: Admission  # a sequence of a request that already has the model
    operations: Admission  # update, sleep and wake; admitted ones run one at a time
    transitions: Mapping[Event, State]


_S, _E = State, Event
_ADMIT, _HOLD, _REFUSE = Admission.ADMIT, Admission.HOLD, Admission.REFUSE
_ENDINGS = {_E.STOP: _S.STOPPED, _E.FAIL: _S.FAILED, _E.HANG: _S.HUNG}


def _final(state: State) -> dict[Event, State]:
    """A final state ignores the events of operations that have yet to be cancelled."""
    return dict.fromkeys(Event, state)


# While draining, the HTTP side turns new requests away. Those that reach us were accepted earlier.
# fmt: off
TABLE: Mapping[State, Row] = {
    _S.STARTING: Row("starting", "loading", _HOLD, _HOLD, _HOLD, _ENDINGS | {
        _E.VERIFIED: _S.SERVING, _E.DRAIN: _S.STOPPED,
        _E.OFFER: _S.UNLOADED, _E.GAVE_UP: _S.LOAD_FAILED}),
    _S.SERVING: Row("ready", "ready", _ADMIT, _ADMIT, _ADMIT, _ENDINGS | {
        _E.UPDATE: _S.UPDATING, _E.SLEEP: _S.FALLING_ASLEEP, _E.YIELD: _S.YIELDING,
        _E.DRAIN: _S.DRAINING}),
    _S.UPDATING: Row("ready", "ready", _ADMIT, _HOLD, _ADMIT, _ENDINGS | {
        _E.VERIFIED: _S.SERVING, _E.GAVE_UP: _S.SERVING, _E.DRAIN: _S.DRAINING_UPDATING}),
    _S.FALLING_ASLEEP: Row("sleeping", "sleeping", _REFUSE, _HOLD, _ADMIT, _ENDINGS | {
        _E.ENGINE_IDLE: _S.ASLEEP, _E.GAVE_UP: _S.SERVING, _E.DRAIN: _S.DRAINING_FALLING_ASLEEP}),
    _S.ASLEEP: Row("sleeping", "sleeping", _REFUSE, _REFUSE, _ADMIT, _ENDINGS | {
        _E.WAKE: _S.WAKING, _E.OFFER: _S.UNLOADED, _E.DRAIN: _S.DRAINING_ASLEEP}),
    _S.WAKING: Row("starting", "loading", _HOLD, _REFUSE, _HOLD, _ENDINGS | {
        _E.VERIFIED: _S.SERVING, _E.GAVE_UP: _S.ASLEEP, _E.DRAIN: _S.DRAINING_WAKING}),

    _S.YIELDING: Row("ready", "ready", _HOLD, _ADMIT, _HOLD, _ENDINGS | {
        _E.UNLOAD: _S.UNLOADED, _E.GAVE_UP: _S.SERVING, _E.DRAIN: _S.DRAINING_YIELDING}),
    _S.UNLOADED: Row("ready", "unloaded", _HOLD, _REFUSE, _ADMIT, _ENDINGS | {
        _E.LOAD: _S.LOADING, _E.SLEEP: _S.ASLEEP, _E.DRAIN: _S.DRAINING_UNLOADED}),
    _S.LOADING: Row("ready", "loading", _HOLD, _REFUSE, _HOLD, _ENDINGS | {
        _E.VERIFIED: _S.SERVING, _E.GAVE_UP: _S.LOAD_FAILED, _E.DRAIN: _S.DRAINING_LOADING}),
    _S.LOAD_FAILED: Row("ready", "failed", _REFUSE, _REFUSE, _ADMIT, _ENDINGS | {
        _E.OFFER: _S.UNLOADED, _E.SLEEP: _S.ASLEEP, _E.DRAIN: _S.DRAINING_LOAD_FAILED}),

    _S.DRAINING: Row("draining", "ready", _ADMIT, _ADMIT, _REFUSE, _ENDINGS | {
        _E.UPDATE: _S.DRAINING_UPDATING, _E.YIELD: _S.DRAINING_YIELDING}),
    _S.DRAINING_UPDATING: Row("draining", "ready", _ADMIT, _HOLD, _REFUSE, _ENDINGS | {
        _E.VERIFIED: _S.DRAINING, _E.GAVE_UP: _S.DRAINING}),
    _S.DRAINING_FALLING_ASLEEP: Row("draining", "sleeping", _ADMIT, _HOLD, _REFUSE, _ENDINGS | {
        _E.ENGINE_IDLE: _S.DRAINING_ASLEEP, _E.GAVE_UP: _S.DRAINING}),
    _S.DRAINING_ASLEEP: Row("draining", "sleeping", _ADMIT, _REFUSE, _REFUSE, _ENDINGS | {
        _E.WAKE: _S.DRAINING_WAKING}),
    _S.DRAINING_WAKING: Row("draining", "loading", _HOLD, _REFUSE, _REFUSE, _ENDINGS | {
        _E.VERIFIED: _S.DRAINING, _E.GAVE_UP: _S.DRAINING_ASLEEP}),
    _S.DRAINING_YIELDING: Row("draining", "ready", _HOLD, _ADMIT, _REFUSE, _ENDINGS | {
        _E.UNLOAD: _S.DRAINING_UNLOADED, _E.GAVE_UP: _S.DRAINING}),
    _S.DRAINING_UNLOADED: Row("draining", "unloaded", _HOLD, _REFUSE, _REFUSE, _ENDINGS | {
        _E.LOAD: _S.DRAINING_LOADING}),
    _S.DRAINING_LOADING: Row("draining", "loading", _HOLD, _REFUSE, _REFUSE, _ENDINGS | {
        _E.VERIFIED: _S.DRAINING, _E.GAVE_UP: _S.DRAINING_LOAD_FAILED}),
    _S.DRAINING_LOAD_FAILED: Row("draining", "failed", _REFUSE, _REFUSE, _REFUSE, _ENDINGS),

    _S.STOPPED: Row(
        "draining", "unloaded", _REFUSE, _REFUSE, _REFUSE, _final(_S.STOPPED) | _ENDINGS),
    _S.FAILED: Row("failed", "failed", _REFUSE, _REFUSE, _REFUSE, _final(_S.FAILED)),
    _S.HUNG: Row("failed", "failed", _REFUSE, _REFUSE, _REFUSE, _final(_S.HUNG)),
}
# fmt: on

FINAL_STATES = frozenset(_ENDINGS.values())


class StateMachine:
    """The current state. Only `apply` changes it, and it tells `on_change` at once."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._state = State.STARTING
        self._on_change = on_change
        self._changed = asyncio.Event()

    @property
    def state(self) -> State:
        return self._state

    @property
    def row(self) -> Row:
        return TABLE[self._state]

    def can(self, event: Event) -> bool:
        """Whether `event` leads to another state."""
        return self.row.transitions.get(event, self._state) is not self._state

    def apply(self, event: Event) -> None:
        if event not in self.row.transitions:
            raise RuntimeError(f"{event} cannot happen in {self._state}")
        if self.can(event):
            self._state = self.row.transitions[event]
            self._on_change()
            self._changed.set()
            self._changed = asyncio.Event()

    async def admits(self, column: Callable[[Row], Admission]) -> bool:
        """Wait while that column of the table says to hold, then tell whether it admits."""
        while column(self.row) is Admission.HOLD:
            await self._changed.wait()
        return column(self.row) is Admission.ADMIT
