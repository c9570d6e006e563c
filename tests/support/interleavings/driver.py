"""Performs the stateful test's actions on one real server, and checks every outcome."""

import json
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from typing import NamedTuple

import psutil

from tests.support.gate import Gate
from tests.support.interleavings.catalog import (
    ADAPTERS,
    CHANGED_FILES,
    CHECKPOINTS,
    GRAMMAR_QUESTIONS,
    OTHER_CONFIG,
    WEIGHTS,
    request_body,
)
from tests.support.interleavings.children import GRAMMAR, PREFETCH, find_children
from tests.support.interleavings.oracle import (
    Ask,
    ModelOracle,
    Outcome,
    Request,
    Source,
    assert_clear_error,
)
from tests.support.models import copy_checkpoint
from tests.support.process import ServerProcess
from tests.support.serving import ADMIN_FLAGS, admin

DEADLINE = 90  # seconds for any outcome, including the wait for a stopped child to be replaced
IDLE_TIMEOUT = 0.2
_MAX_IN_FLIGHT = 8
# A stopped child makes the test wait for the server's deadline, so most are killed instead.
_STEPS_BETWEEN_STOPS = 100


class Layout(NamedTuple):
    models: tuple[str, ...]
    releases_idle: bool = False
    tp_size: int = 1
    has_draft: bool = False

    @property
    def loads_on_demand(self):
        return self.releases_idle or len(self.models) > 1


class Driver:
    """Admin calls run one at a time, while requests and the loads that they cause go on."""

    def __init__(self, layout, catalog, root):
        self.layout, self.counts = layout, Counter()
        self._catalog, self._root, self._folder_numbers = catalog, root, count()
        references = catalog.references(layout.tp_size)
        self.models = {
            name: ModelOracle(self._new_source(checkpoint), references)
            for checkpoint, name in enumerate(layout.models)
        }
        self._requests: list[Request] = []
        self._history: list[str] = []
        self._step = 1
        self._signalled = {GRAMMAR: [], PREFETCH: []}
        self._next_stop = {GRAMMAR: 0, PREFETCH: 0}  # the step

        env = {}
        if layout.has_draft:  # It is as large as the model, so the server would hardly ever use it.
            gate = Gate(root, armed=False)
            gate.always_draft()
            env = gate.env
        self._cleanup = ExitStack()  # The server ends first, which ends the threads' requests.
        self._threads = self._cleanup.enter_context(ThreadPoolExecutor(_MAX_IN_FLIGHT + 1))
        self._cleanup.callback(self._kill_signalled_children)
        self.server = self._cleanup.enter_context(ServerProcess(*self._flags(), env=env))
        self.server.http.timeout = DEADLINE

    def close(self):
        self._cleanup.close()

    def report(self):
        """Save the whole history and the server's log, and return the end of each."""
        (self._root / "history.txt").write_text("\n".join(self._history))
        (self._root / "server.log").write_text(self.server.log)
        ends = [*self._history[-40:], "", *self.server.log.splitlines()[-20:]]
        return "\n".join([f"history.txt and server.log in {self._root} end with:", *ends])

    # Requests

    def send(self, ask):
        if len(self._requests) == _MAX_IN_FLIGHT:
            self._check(self._requests[0])
        model = self.models[ask.model]
        # A killed child counts as running until the server has noticed and reaped it.
        is_grammar_process_down = any(child.is_running() for child in self._signalled[GRAMMAR])
        outcome = self._threads.submit(self._generate, ask)
        request = Request(ask, self._step, len(model.sources) - 1, set(), outcome)
        if ask.adapter is None or ask.adapter in model.adapters:
            request.adapters.add(model.adapters.get(ask.adapter))
        else:
            request.allowed_errors.add(404)
        if model.is_asleep or model.may_fail_to_load:
            request.allowed_errors.add(503)
        if is_grammar_process_down:
            self._allow_grammar_errors([request])
        self._requests.append(request)
        self._note(f"send {ask}")

    def begin_step(self, asks, lead):
        """Send requests `lead` seconds ahead of the step's action."""
        for ask in asks:
            self.send(ask)
        time.sleep(lead)
        self.counts["steps"] += 1
        self.counts["requests in flight at an action"] += sum(
            not request.outcome.done() for request in self._requests
        )

    def finish_step(self):
        for request in [request for request in self._requests if request.outcome.done()]:
            self._check(request)
        assert self.server.process.poll() is None, "The server has ended."
        assert self.server.http.get("/livez").status_code == 200
        self._step += 1

    def wait_for_replies(self):
        while self._requests:
            self._check(self._requests[0])

    def wait_until_idle(self):
        self.wait_for_replies()
        if self.layout.releases_idle:
            self._note("wait for the idle timeout")
            time.sleep(1.2 * IDLE_TIMEOUT)

    def _generate(self, ask):
        body = request_body(ask.question) | {"model": ask.model, "stream": ask.stream}
        if ask.adapter and ask.stream:  # Use both ways to name an adapter.
            body["lora_path"] = ask.adapter
        elif ask.adapter:
            body["model"] = f"{ask.model}:{ask.adapter}" if self.layout.models[1:] else ask.adapter
        response = self.server.http.post("/generate", json=body)
        if response.status_code != 200 or not ask.stream:
            return Outcome(response.status_code, response.json())
        *_, last, done = response.text.strip().split("\n\n")
        assert done == "data: [DONE]"
        event = json.loads(last.removeprefix("data: "))  # Events are cumulative.
        return Outcome(event["error"]["code"] if "error" in event else 200, event)

    def _check(self, request):
        self._requests.remove(request)
        outcome = request.outcome.result(DEADLINE)
        self._allow_lost_adapters([request])
        detail = outcome.body.get("error") or outcome.body["meta_info"]["weight_version"]
        self._note(f"{request.ask} of step {request.step} got {outcome.status}: {detail}")
        self.counts[self.models[request.ask.model].check(request, outcome)] += 1

    def _allow_lost_adapters(self, requests):
        for request in requests:
            if request.ask.adapter in self.models[request.ask.model].doubtful_adapters:
                request.allowed_errors |= {404, 503}

    def _requests_for(self, name):
        return [request for request in self._requests if request.ask.model == name]

    def _allow_unavailable(self, name):
        for request in self._requests_for(name):
            request.allowed_errors.add(503)

    # Admin calls

    def update(self, name, checkpoint, *, is_named=True, aborts=False):
        model = self.models[name]
        if checkpoint == "overflowing" and model.source.changed_at is not None:
            return  # The old files could not be restored, and the docs say that the server ends.
        source = self._new_source(checkpoint)
        version = source.folder.name if is_named else None
        for request in self._requests_for(name):
            request.may_be_aborted |= aborts
        body = {"weight_version": version, "abort_all_requests": aborts}
        self._note(f"{source.folder.name} holds checkpoint {checkpoint}")
        if self._admin("/update_weights_from_disk", name, model_path=str(source.folder), **body):
            # The canary of a model that is not loaded runs only at its next load.
            may_be_unloaded = model.is_asleep or self.layout.loads_on_demand
            assert source.is_intact or (checkpoint == "overflowing" and may_be_unloaded)
            model.accept_update(source, version)
            if not source.is_intact:
                self._allow_unavailable(name)
        else:
            assert not model.must_accept_update(checkpoint), "A good update was refused."

    def release(self, name):
        self._allow_unavailable(name)
        assert self._admin("/release_memory_occupation", name)
        self.models[name].is_asleep = True

    def resume(self, name):
        model = self.models[name]
        if self._admin("/resume_memory_occupation", name):
            model.is_asleep = False
        else:
            assert model.source.changed_at is not None or not model.source.is_intact

    def load_adapter(self, name, adapter_name, adapter, afterwards):
        """Load an adapter from a new folder, and then "keep", "delete" or "replace" its files."""
        model, folder = self.models[name], self._copy(self._catalog.adapter(adapter))
        self._allow_lost_adapters(self._requests)
        self._note(f"{folder.name} holds the adapter {adapter}; afterwards, {afterwards} it")
        if self._admin("/load_lora_adapter", name, lora_name=adapter_name, lora_path=str(folder)):
            assert adapter != "misshapen"
            model.accept_adapter(adapter_name, adapter)
            for request in self._requests_for(name):
                if request.ask.adapter == adapter_name:
                    request.adapters.add(adapter)
        elif adapter in ADAPTERS and adapter_name not in model.adapters:
            is_damaged = model.source.changed_at is not None or not model.source.is_intact
            assert is_damaged, "A good adapter was refused."
        if afterwards != "keep":
            shutil.rmtree(folder)
        if afterwards == "replace":
            other = next(other for other in ADAPTERS if other != adapter)
            copy_checkpoint(self._catalog.adapter(other), folder)

    def unload_adapter(self, name, adapter_name):
        self._allow_lost_adapters(self._requests)
        for request in self._requests_for(name):
            if request.ask.adapter == adapter_name:
                request.allowed_errors.add(404)  # It may not have reached the server yet.
        model = self.models[name]
        adapter = model.adapters.pop(adapter_name, None)
        if self._admin("/unload_lora_adapter", name, lora_name=adapter_name):
            assert adapter is not None
        else:
            assert not adapter or adapter_name in model.doubtful_adapters, "It has been lost."
        model.doubtful_adapters.discard(adapter_name)

    def repair(self, name):
        """Update and resume a model as needed, give it the adapter x, and require an answer."""
        model = self.models[name]
        if model.may_fail_to_load or model.source.changed_at is not None:
            updates = len(model.sources)
            for checkpoint in (self._step % OTHER_CONFIG, OTHER_CONFIG):
                if len(model.sources) == updates:
                    self.update(name, checkpoint)
            assert len(model.sources) > updates, "No update can repair the model."
        if model.is_asleep:
            self.resume(name)
        if "x" not in model.adapters.keys() - model.doubtful_adapters:
            self.unload_adapter(name, "x")
            self.load_adapter(name, "x", ADAPTERS[0], "keep")
        self.send(Ask(name, None, "short", stream=False))

    def _admin(self, route, name, **body):
        """Return True if the call succeeds. Otherwise it must be refused with a clear error."""
        self._note(f"{route} for {name}: {body}")
        self.counts["admin calls"] += 1
        response = admin(self.server, route, model=name, **body)
        self._note(f"{route} got {response.status_code}: {response.json().get('message')}")
        assert response.status_code in (200, 400), response.text
        if response.status_code == 400:
            assert_clear_error(Outcome(400, response.json()))
        return response.status_code == 200

    # Files

    def replace_files(self, name, checkpoint, *, in_place):
        """Turn the model's folder into another checkpoint, one file at a time."""
        model = self.models[name]
        source = model.source
        if source.checkpoint not in CHECKPOINTS:
            return
        self._note(f"make {source.folder.name} of {name} checkpoint {checkpoint}, {in_place=}")
        if source.deleted_file:
            self._write(name, source.deleted_file, in_place=False)
            source.deleted_file = None
        while source.checkpoint != checkpoint:
            before = source.checkpoint
            source.checkpoint += 1 if checkpoint > before else -1
            self._write(name, CHANGED_FILES[min(before, source.checkpoint)], in_place)

    def delete_file(self, name, file):
        source = self.models[name].source
        if source.is_intact:
            self._note(f"delete {file} in {source.folder.name} of {name}")
            source.deleted_file = file
            self._mark_changed(name)
            (source.folder / file).unlink()

    def _write(self, name, file, in_place):
        model = self.models[name]
        self._mark_changed(name)
        new = self._catalog.checkpoint(model.source.checkpoint) / file
        # A single model maps its first weights even if it gets no lease, and ends if they change.
        may_end_server = file == WEIGHTS and len(self.models) == len(model.sources) == 1
        if in_place and not may_end_server:
            shutil.copyfile(new, model.source.folder / file)
        else:
            shutil.copyfile(new, self._root / file).replace(model.source.folder / file)

    def _mark_changed(self, name):
        model = self.models[name]
        model.source.changed_at = self._step
        self.counts["file changes"] += 1
        if self.layout.loads_on_demand:
            model.allow_load_of(model.source.checkpoint)
            model.may_fail_to_load = True
            self._allow_unavailable(name)

    def _new_source(self, checkpoint):
        return Source(self._copy(self._catalog.checkpoint(checkpoint)), checkpoint, {checkpoint})

    def _copy(self, folder):
        return copy_checkpoint(folder, self._root / f"folder-{next(self._folder_numbers)}")

    # Children

    def stop_grammar_process(self, name):
        """Stop the grammar process during one request, and ahead of another."""
        ask = Ask(name, None, GRAMMAR_QUESTIONS[0], stream=False)
        self.send(ask)
        self._check(self._requests[-1])  # A process that is still starting has a longer deadline.
        self.send(ask)
        self._allow_grammar_errors(self._requests)
        self._stop_child(GRAMMAR, until=self._requests[-1].outcome)
        self.send(ask)

    def stop_prefetch_child(self, name):
        """Release and resume a model, and stop the child that prefetches for the resume."""
        self.release(name)
        resume = self._threads.submit(self.resume, name)
        self._stop_child(PREFETCH, until=resume)
        resume.result()

    def _stop_child(self, kind, *, until):
        """Stop or kill a child of this kind, if one appears before the future `until` is done."""
        while not (children := find_children(self.server, kind)):
            if until.done():
                return
            time.sleep(0.003)
        number = signal.SIGKILL if self._step < self._next_stop[kind] else signal.SIGSTOP
        with suppress(psutil.NoSuchProcess):
            children[0].send_signal(number)
            self._signalled[kind].append(children[0])
            if number == signal.SIGSTOP:
                self._next_stop[kind] = self._step + _STEPS_BETWEEN_STOPS
            self._note(f"{number.name} to {kind}")
            self.counts[f"{number.name} to {kind}"] += 1

    def _allow_grammar_errors(self, requests):
        for request in requests:
            if request.ask.question in GRAMMAR_QUESTIONS:
                request.allowed_errors |= {500, 503}

    def _kill_signalled_children(self):
        for child in (*self._signalled[GRAMMAR], *self._signalled[PREFETCH]):
            with suppress(psutil.NoSuchProcess):
                child.kill()  # A stopped child cannot notice that its server has ended.

    def _flags(self):
        layout = self.layout
        flags = [*ADMIN_FLAGS, "--tp-size", layout.tp_size, "--disable-access-log"]
        # These limits are low, so that requests wait for an adapter slot and are preempted.
        flags += ["--enable-lora", "--max-loras-per-batch", 1, "--max-total-tokens", 400]
        if layout.models[1:]:
            paths = [f"{name}={model.source.folder}" for name, model in self.models.items()]
            flags += ["--max-loaded-models", len(paths) - 1, "--models", *paths]
        else:
            ((name, model),) = self.models.items()
            flags += ["--model-path", model.source.folder, "--served-model-name", name]
        if layout.releases_idle:
            flags += ["--idle-timeout", IDLE_TIMEOUT]
        if layout.has_draft:
            flags += ["--speculative-draft-model-path", self._catalog.draft]
            flags += ["--speculative-num-draft-tokens", 2]
        return flags

    def _note(self, event):
        self._history.append(f"{time.strftime('%X')} step {self._step}: {event}")
