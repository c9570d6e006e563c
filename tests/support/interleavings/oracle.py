"""What the docs allow a server to reply, given all that the stateful test has done to it."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.support.interleavings.catalog import BAD_ADAPTERS, CHECKPOINTS, OTHER_CONFIG, answer_of


class Ask(NamedTuple):
    model: str
    adapter: str | None  # the name that it was loaded under
    question: str
    stream: bool


class Outcome(NamedTuple):
    status: int  # of a stream that ends with an error, that error's code
    body: dict


@dataclass
class Request:
    """A request in flight. An action that may rightly affect it widens what it may get."""

    ask: Ask
    step: int
    oldest_source: int  # Once an update has returned, no new request may get an earlier version.
    adapters: set[str | None]  # what its adapter's name has meant since it was sent
    outcome: Future[Outcome]
    allowed_errors: set[int] = field(default_factory=set)
    may_be_aborted: bool = False


@dataclass
class Source:
    """The folder that the start or an update gave to a model."""

    folder: Path
    checkpoint: int | str  # what it holds now
    loadable: set[int | str]  # what the server may have loaded from it
    changed_at: int | None = None  # the step
    deleted_file: str | None = None

    @property
    def is_intact(self):
        return self.deleted_file is None and self.checkpoint in CHECKPOINTS


class Version(NamedTuple):
    source: int
    checkpoint: int | str


class ModelOracle:
    """Invariant: a name in `versions` never changes its meaning.

    An update may give the name. If the server chooses it, the first reply with it defines it.
    """

    def __init__(self, source, references):
        self.sources, self._references = [source], references
        self.versions: dict[str, Version] = {}
        self.adapters: dict[str, str] = {}  # from the name in the server to that in the catalog
        # A load unloads the adapters if it finds another config. These may have met that fate.
        self.doubtful_adapters: set[str] = set()
        self.configs = configs_of(source.loadable)  # that the next load may find or replace
        self.is_asleep = False
        self.may_fail_to_load = False

    @property
    def source(self):
        return self.sources[-1]

    def must_accept_update(self, checkpoint):
        """Return True if the checkpoint is good and certainly has the model's config."""
        configs = configs_of({checkpoint, *self.source.loadable})
        return checkpoint in CHECKPOINTS and len(configs) == 1

    def allow_load_of(self, checkpoint):
        self.source.loadable.add(checkpoint)
        self.configs |= configs_of({checkpoint})
        if len(self.configs) > 1:
            self.doubtful_adapters |= self.adapters.keys()

    def accept_adapter(self, name, adapter):
        assert name not in self.adapters or name in self.doubtful_adapters
        self.adapters[name] = adapter
        self.doubtful_adapters.discard(name)
        # The canary of a model that is not loaded finds a bad adapter only at the next load.
        if len(self.configs) > 1 or adapter in BAD_ADAPTERS:
            self.doubtful_adapters.add(name)

    def accept_update(self, source, name):
        if name is not None:
            self.versions[name] = Version(len(self.sources), source.checkpoint)
        self.sources.append(source)
        self.allow_load_of(source.checkpoint)
        self.may_fail_to_load = not source.is_intact

    def check(self, request, outcome):
        """Assert that the request may have this outcome, and return the kind of outcome."""
        if outcome.status != 200:
            assert_clear_error(outcome)
            assert outcome.status in request.allowed_errors, "Nothing explains this error."
            return "errors"

        answer = answer_of(outcome.body)
        is_aborted = answer["finish_reason"]["type"] == "abort"
        assert request.may_be_aborted or not is_aborted, "Nothing has aborted this request."
        if is_aborted and not answer["output_ids"]:
            return "aborted replies"
        name = outcome.body["meta_info"]["weight_version"]
        matches = self._matching(request, answer, is_aborted)
        allowed = [
            version
            for version in self._meanings(name)
            if version.source >= request.oldest_source
            and any((version.checkpoint, adapter) in matches for adapter in request.adapters)
        ]
        assert allowed, (
            f"The reply names version {name!r}, which may be {self._meanings(name)}, and its "
            f"source must be {request.oldest_source} or later. Its adapter may be one of "
            f"{request.adapters}. It equals the fresh answers of {matches}."
        )
        if is_aborted:
            return "aborted replies"
        self.versions[name] = allowed[-1]
        # The model has served since its folder last changed, so no failed load is being waited out.
        is_current = request.oldest_source == len(self.sources) - 1
        if is_current and self.source.is_intact and request.step > (self.source.changed_at or 0):
            self.may_fail_to_load, self.configs = False, configs_of(self.source.loadable)
        return "exact replies"

    def _meanings(self, name):
        if name in self.versions:
            return [self.versions[name]]
        return [
            Version(index, checkpoint)
            for index, source in enumerate(self.sources)
            for checkpoint in source.loadable
        ]

    def _matching(self, request, answer, is_aborted):
        """Return each checkpoint and adapter with which a fresh server gives this answer."""
        scores = answer["output_token_logprobs"]
        return [
            (checkpoint, adapter)
            for (checkpoint, adapter, question), fresh in self._references.items()
            if question == request.ask.question
            and (
                fresh["output_token_logprobs"][: len(scores)] == scores
                if is_aborted
                else fresh == answer
            )
        ]


def configs_of(checkpoints):
    return {"other" if checkpoint == OTHER_CONFIG else "usual" for checkpoint in checkpoints}


def assert_clear_error(outcome):
    message = outcome.body["error"]["message"]
    assert " " in message
    # These are the marks of an exception that the server did not expect.
    assert not any(mark in message for mark in ("Error(", "Traceback", "broke off")), message
