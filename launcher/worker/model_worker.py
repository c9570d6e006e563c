"""Performs the front's tasks for one model in a rank, and holds its storage and scheduler."""

import time
from collections.abc import Mapping
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher.ipc import messages, prefix_messages
from launcher.ipc.channel import Channel, ModelChannel, Sender
from launcher.worker.footprint import measure
from launcher.worker.loaded_model import LoadedModel
from launcher.worker.stepper import Stepper
from launcher.worker.tasks import Tasks
from launcher.worker.verification.scan import scan
from launcher.worker.weights.commit import OnProgress
from launcher.worker.weights.mapped_files import MappedFiles
from launcher.worker.weights.storage import lay_out
from server.core.device import Device
from server.core.protocol import FlushCache
from server.models.spec import ModelSpec

if TYPE_CHECKING:
    from launcher.worker.adapters import AdapterStore
    from launcher.worker.prefixes.service import SavedPrefixes
    from launcher.worker.trainer import TrainerLink

_SAVED_PREFIXES = "launcher.worker.prefixes.service:SavedPrefixes"
_HEAD_START = 0.25  # seconds that deferred work leaves to the requests that waited for the load
_MAX_HEAD_START = 2.0  # for a copy of the weights, while those requests are still running
_HEAD_START_CHECK_SECONDS = 0.05


class ModelWorker:
    def __init__(
        self,
        index: int,
        config: messages.RankConfig,
        device: Device,
        front: Channel,
        followers: list[Sender],
        models: Mapping[int, "ModelWorker"],
    ) -> None:
        """`models` are all the models in this rank, by index, this one included."""
        self.index = index
        self.loaded: LoadedModel | None = None
        self.tasks = Tasks(front, device)
        self.capture_due: float | None = None  # on rank 0, while graphs are left to capture
        self._unmeasured_config = config
        self._config = config  # `Measure` fixes the size of the pools in this one
        self._device, self._rank = device, device.group.rank
        self._front, self._models = front, models
        self._shape = ""  # as last measured
        self._capture_rest_id = 0
        self._follower_channels = [ModelChannel(follower, index) for follower in followers]
        self._adapter_digests: dict[int, bytes] = {}  # by id, and only for saved prefixes
        self.prefixes: SavedPrefixes | None = None
        if config.prefix_store is not None:
            arguments = config, front, self._follower_channels, self._adapter_digests
            self.prefixes = resolve_name(_SAVED_PREFIXES)(*arguments)
        self.stepper = self._new_stepper()

    def perform(self, id: int, task: messages.Task) -> messages.Done | None:
        """Return the answer for the front, or None if it comes later."""
        match task:
            case messages.Describe(paths, use_mmap) if self._rank % self._config.local_size == 0:
                from launcher.checkpoint.formats.pickle import describe

                tensors = [describe(path, use_mmap=use_mmap) for path in paths]
                return messages.Done(id, tensors=tensors)
            case messages.Measure():
                return messages.Done(id, footprint=self._measure(task))
            case messages.Allocate():
                return messages.Done(id, allocation=self._allocate(task))
            case messages.SettlePools():
                return messages.Done(id, allocation=self._settle_pools())
            case messages.ReplacePools(has_pools):
                self.stepper.drop_caches()
                self._current().replace_pools(has_pools=has_pools)
            case messages.Capture(defer):
                # A capture stalls the other models' steps, which can run between deferred ones.
                defer |= self._config.has_several_models
                kernels, seconds = self._current().capture(defer=defer)
                return messages.Done(id, compiled_kernels=kernels, compile_seconds=seconds)
            case messages.Commit(plan, plain_reads):
                plain_reads |= self._config.has_several_models  # A SIGBUS would end them all.
                self._current().commit(plan, self.tasks.reporter(id), plain_reads=plain_reads)
            case messages.CheckStorage():
                self._current().check_storage()
            case messages.CheckValues():
                self._release_received()
                finite = self._current().check_values(self.tasks.leave_collectives)
                self.stepper.publish([])
                return messages.Done(id, finite=finite, deferred=self._current().deferred)
            case messages.CaptureRest():
                self._capture_rest_id = id
                self.capture_due = None if self._rank else time.monotonic() + _HEAD_START
                return None
            case messages.Detach():
                self._detach(id)
            case messages.CommitTower(plan, is_urgent):
                threads = self._config.commit_threads if is_urgent else self._spare_threads
                self._current().commit_tower(plan, threads, self.tasks.reporter(id))
            case messages.CheckTower() if tower := self._current().tower:
                tower.verify()
            case messages.Scan():
                self._scan(task, self.tasks.reporter(id))
            case messages.JoinTrainer():
                self._trainer.join(task)
            case messages.LeaveTrainer(group_name):
                self._trainer.leave(group_name)
            case messages.Receive():
                refusal = self._trainer.receive(task, self.loaded, self.tasks.reporter(id))
                return messages.Done(id, refusal=refusal)
            case messages.CommitReceived():
                self._trainer.commit(self._current(), self.tasks.reporter(id))
            case messages.DropReceived():
                self._release_received()
            case messages.ReadAdapters(plans, config, dtype):
                spec = ModelSpec(config, self._rank, self._config.tp_size)
                self._adapters.read(plans, spec, dtype, self.tasks.reporter(id))
            case messages.CheckAdapters(ids):
                faulty = self._adapters.check(ids, self._current().runner)
                return messages.Done(id, faulty_adapter=faulty)
            case messages.DropAdapter(adapter):
                if self.prefixes and self.prefixes.planner:
                    self.prefixes.planner.first_pages.cancel()  # It may be using this adapter.
                    self.stepper.publish([])
                self._adapters.drop(adapter, self.loaded.runner if self.loaded else None)
            case messages.Release():
                self._release()
            case messages.HandOver(model_index):
                self._hand_over(self._models[model_index])
            case _ if isinstance(task, prefix_messages.PrefixTask):
                return self._perform_on_prefixes(id, task)
        return messages.Done(id)

    def _perform_on_prefixes(
        self, id: int, task: prefix_messages.PrefixTask
    ) -> messages.Done | None:
        assert self.prefixes is not None
        if isinstance(task, prefix_messages.OpenPrefixes):
            self.stepper.open_prefixes(task.fingerprint)
        done = self.prefixes.perform(id, task)
        if isinstance(task, prefix_messages.ErasePrefixes):
            self.stepper.handle(FlushCache())
        return done

    def _settle_pools(self) -> messages.Allocation:
        """Use only as much of the pools as every node has allocated."""
        loaded, least = self._current(), self._device.group.all_reduce_min
        loaded.state_slots = least(loaded.state_slots)
        loaded.allocation = replace(
            loaded.allocation,
            context_length=least(loaded.allocation.context_length),
            kv_tokens=least(loaded.allocation.kv_tokens),
        )
        self.stepper.attach(loaded, self._config)
        return loaded.allocation

    def capture_next(self) -> None:
        loaded = self._current()
        loaded.capture_next()
        self._front.send(messages.Advanced(self._capture_rest_id, 0, 0))  # for the watchdog
        if loaded.deferred is None:
            self.capture_due = None
            self._front.send(messages.Done(self._capture_rest_id))

    @cached_property
    def _adapters(self) -> "AdapterStore":
        from launcher.worker.adapters import AdapterStore

        return AdapterStore(self._device.ops, self._adapter_digests if self.prefixes else None)

    @cached_property
    def _trainer(self) -> "TrainerLink":
        from launcher.worker.trainer import TrainerLink

        return TrainerLink(self._device, self._config)

    def _release_received(self) -> None:
        if "_trainer" in vars(self):  # Otherwise no trainer has called, so import nothing.
            self._trainer.release_memory()

    def _new_stepper(self) -> Stepper:
        front = ModelChannel(self._front, self.index)
        return Stepper(self._rank, front, self._follower_channels, self.prefixes)

    def _measure(self, task: messages.Measure) -> messages.Footprint:
        config = self._unmeasured_config
        self._config, footprint = measure(task.plan, config, self._device, task.shares, task.lora)
        if footprint.shape != self._shape:  # The scheduler was made for other pools.
            self._shape, self.stepper = footprint.shape, self._new_stepper()
        return footprint

    def _allocate(self, task: messages.Allocate) -> messages.Allocation:
        if self.loaded is not None:
            self._release()
        self.loaded = LoadedModel(
            task.plan,
            self._config,
            self._device,
            mapping=task.mapping,
            kv_tokens=self.stepper.kv_tokens,
            lora=task.lora,
            has_pools=task.has_pools,
        )
        if self._config.node is None:  # Otherwise `SettlePools` follows.
            self.stepper.attach(self.loaded, self._config)
        return self.loaded.allocation

    @property
    def _spare_threads(self) -> int:
        """How many threads may read weights while requests are running."""
        return 1 if self._device.shares_cores else self._config.commit_threads

    def _scan(self, task: messages.Scan, report: OnProgress) -> None:
        # There is nothing to compare the layout with while the model is released.
        loaded = self.loaded and (self.loaded.tower if task.is_tower else self.loaded)
        plan = task.plan
        layout = loaded.layout_of_update(plan) if loaded else lay_out(plan, self._device)
        del loaded  # A scan that stalls must not keep the model's memory from being freed.
        scan(plan, layout, self._device.ops, self._spare_threads, report)

    def _detach(self, id: int) -> None:
        """Copy the mapped weights. Leave requests half of the time, unless a writer is waiting."""
        mapped, done, report = self._current().mapped, 0, self.tasks.reporter(id)
        deadline = time.monotonic() + _MAX_HEAD_START
        self.tasks.sleep(id, _HEAD_START)
        while self._should_yield_to_requests(mapped) and time.monotonic() < deadline:
            self.tasks.sleep(id, _HEAD_START_CHECK_SECONDS)
        started = time.monotonic()
        for copied in self._current().detach():
            report(done := done + copied, mapped.nbytes)
            if self._should_yield_to_requests(mapped):
                self.tasks.sleep(id, time.monotonic() - started)
            started = time.monotonic()

    def _should_yield_to_requests(self, mapped: MappedFiles) -> bool:
        is_busy = any(model.stepper.has_requests for model in tuple(self._models.values()))
        return is_busy and not mapped.writer_is_waiting()

    def _release(self) -> None:
        self._forget_storage()
        self._release_received()
        self._device.release_memory()

    def _hand_over(self, target: "ModelWorker") -> None:
        """Give `target` the storage. It has its own scheduler, so it finds no cached prefix."""
        target.loaded = self._current()
        target.loaded.mapped.discard()
        target.stepper.attach(target.loaded, target._config)
        self._forget_storage()

    def _forget_storage(self) -> None:
        self.loaded = self.capture_due = None
        self.stepper.release()

    def _current(self) -> LoadedModel:
        assert self.loaded is not None
        return self.loaded
