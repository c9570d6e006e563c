"""A model's states, what each one admits, and the events that lead from one to another."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from launcher.tasks.orchestrator import Notifier
from server.frontend.lifecycle import Admission, ModelStatus, PublicState


class State(Enum):
    STARTING = auto()
    SERVING = auto()
    PAUSING = auto()  # Admitted requests finish, before an update.
    UPDATING = auto()  # The weights are being replaced.
    FALLING_ASLEEP = auto()  # Admitted requests finish, before a release.
    ASLEEP = auto()
    WAKING = auto()
    # Only a model that is loaded on demand reaches the next four.
    EVICTING = auto()  # Admitted requests finish, to make room for another model.
    UNLOADED = auto()  # A request waits, and starts a load.
    LOADING = auto()
    LOAD_FAILED = auto()
    STOPPED = auto()
    FAILED = auto()


class Event(Enum):
    UPDATE = auto()
    SLEEP = auto()
    WAKE = auto()
    EVICT = auto()
    ALLOW_LOAD = auto()  # From now on, a request loads the model.
    LOAD = auto()
    IDLE = auto()  # The last admitted request has finished.
    VERIFIED = auto()  # The ranks hold verified weights, or else a gate is closed.
    GAVE_UP = auto()  # The operation has ended, and left the ranks as it found them.
    STOP = auto()
    FAIL = auto()


class Gate(Enum):
    """Why a model admits no request, whatever its state. A trainer closes and opens these."""

    PAUSED = auto()  # Requests are held, so that none sees an update that takes several calls.
    NO_WEIGHTS = auto()  # The ranks lack some of the weights, which only a trainer can send.
    NO_POOLS = auto()  # The KV pool and the graphs are released.


class StateRules(NamedTuple):
    public: PublicState  # what the probes and /startup say
    status: ModelStatus  # what /v1/models says
    requests: Admission  # a request that has yet to bind to the model
    sequences: Admission  # a sequence of a request that has
    operations: Admission  # an update, a release, a resume or an adapter; one runs at a time
    transitions: Mapping[Event, State]  # STOP and FAIL are possible in every state


ADMIT, HOLD, REFUSE = Admission.ADMIT, Admission.HOLD, Admission.REFUSE

# fmt: off
RULES: Mapping[State, StateRules] = {
    State.STARTING: StateRules("starting", "loading", HOLD, REFUSE, HOLD, {
        Event.VERIFIED: State.SERVING, Event.GAVE_UP: State.LOAD_FAILED,
        Event.ALLOW_LOAD: State.UNLOADED}),
    State.SERVING: StateRules("ready", "ready", ADMIT, ADMIT, ADMIT, {
        Event.UPDATE: State.PAUSING, Event.SLEEP: State.FALLING_ASLEEP,
        Event.EVICT: State.EVICTING}),
    State.PAUSING: StateRules("ready", "ready", HOLD, ADMIT, ADMIT, {
        Event.IDLE: State.UPDATING, Event.GAVE_UP: State.SERVING}),
    State.UPDATING: StateRules("ready", "ready", HOLD, HOLD, ADMIT, {
        Event.VERIFIED: State.SERVING}),
    State.FALLING_ASLEEP: StateRules("sleeping", "sleeping", REFUSE, ADMIT, ADMIT, {
        Event.IDLE: State.ASLEEP, Event.GAVE_UP: State.SERVING}),
    State.ASLEEP: StateRules("sleeping", "sleeping", REFUSE, REFUSE, ADMIT, {
        Event.WAKE: State.WAKING, Event.ALLOW_LOAD: State.UNLOADED}),
    State.WAKING: StateRules("starting", "loading", HOLD, REFUSE, HOLD, {
        Event.VERIFIED: State.SERVING, Event.GAVE_UP: State.ASLEEP}),
    State.EVICTING: StateRules("ready", "ready", HOLD, ADMIT, HOLD, {
        Event.IDLE: State.UNLOADED, Event.GAVE_UP: State.SERVING}),
    State.UNLOADED: StateRules("ready", "unloaded", HOLD, REFUSE, ADMIT, {
        Event.LOAD: State.LOADING, Event.SLEEP: State.ASLEEP}),
    State.LOADING: StateRules("ready", "loading", HOLD, REFUSE, HOLD, {
        Event.VERIFIED: State.SERVING, Event.GAVE_UP: State.LOAD_FAILED}),
    State.LOAD_FAILED: StateRules("ready", "failed", REFUSE, REFUSE, ADMIT, {
        Event.ALLOW_LOAD: State.UNLOADED, Event.SLEEP: State.ASLEEP}),
    State.STOPPED: StateRules("draining", "unloaded", REFUSE, REFUSE, REFUSE, {}),
    State.FAILED: StateRules("failed", "failed", REFUSE, REFUSE, REFUSE, {}),
}
# fmt: on

_ENDINGS = {Event.STOP: State.STOPPED, Event.FAIL: State.FAILED}


class StateMachine:
    """Invariant: every method that changes what is admitted calls `on_change`."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.state = State.STARTING
        self.is_draining = False
        self.gates: dict[Gate, str] = {}  # those that are closed, each with its reason
        self._on_change = on_change
        self._changed = Notifier()

    @property
    def rules(self) -> StateRules:
        """While draining, accepted requests are served as usual, but no new operation begins."""
        rules = RULES[self.state]
        if self.gates and rules.requests is not REFUSE:
            if self.gates.keys() != {Gate.PAUSED}:
                rules = rules._replace(public="sleeping", status="sleeping", requests=REFUSE)
            else:  # No call can end a pause during a drain.
                rules = rules._replace(requests=REFUSE if self.is_draining else HOLD)
        if self.is_draining and not self.has_ended:
            return rules._replace(public="draining", operations=REFUSE)
        return rules

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDINGS.values()

    def can(self, event: Event) -> bool:
        return event in self.rules.transitions

    def apply(self, event: Event) -> None:
        if event in _ENDINGS and self.state is not State.FAILED:
            self.state = _ENDINGS[event]
        elif self.has_ended:
            return  # The event is from an operation that has yet to be cancelled.
        elif self.can(event):
            self.state = self.rules.transitions[event]
        else:
            raise RuntimeError(f"{event} cannot happen in {self.state}")
        self._announce_change()

    def close_gate(self, gate: Gate, reason: str) -> None:
        self.gates[gate] = reason
        self._announce_change()

    def open_gate(self, gate: Gate) -> None:
        if self.gates.pop(gate, None):
            self._announce_change()

    def drain(self) -> None:
        """Begin to drain. During the start there is nothing to finish, so the model stops."""
        self.is_draining = True
        if self.state is State.STARTING:
            self.state = State.STOPPED
        self._announce_change()

    async def admits_request(self) -> bool:
        """Wait while the state holds requests, and then return whether it admits them."""
        while self.rules.requests is HOLD:
            await self._changed.wait()
        return self.rules.requests is ADMIT

    async def admits_operation(self) -> bool:
        while self.rules.operations is HOLD:
            await self._changed.wait()
        return self.rules.operations is ADMIT

    def _announce_change(self) -> None:
        self._on_change()
        self._changed.notify()
