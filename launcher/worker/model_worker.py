"""One model's place in a rank: its storage while it is loaded, its scheduler, and its tasks."""

import time
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher.checkpoint.plan import LoadPlan
from launcher.ipc import messages as m
from launcher.ipc.channel import Channel, Sender, SlotChannel
from launcher.worker.loaded_model import LoadedModel, lay_out
from launcher.worker.stepper import Stepper
from launcher.worker.tasks import Tasks
from launcher.worker.verification.scan import scan
from launcher.worker.weights.commit import OnProgress
from server.models.spec import ModelSpec
from server.platforms.device import TorchBackedDevice

if TYPE_CHECKING:
    from launcher.worker.adapters import AdapterStore

_HEAD_START = 0.25  # for the requests that were held through the start, before deferred work


class Slot:
    def __init__(
        self,
        index: int,
        config: m.RankConfig,
        device: TorchBackedDevice,
        front: Channel,
        followers: list[Sender],
        slots: Mapping[int, "Slot"],
    ) -> None:
        """`slots` are all of this rank's, this one too."""
        self.index = index
        self.loaded: LoadedModel | None = None
        self.tasks = Tasks(front, device)
        self.capture_due: float | None = None  # on rank 0, while graphs are left to capture
        self._config = self._config_as_given = config  # `Measure` settles the pools in the first
        self._device, self._rank = device, device.group.rank
        self._front, self._followers, self._slots = front, followers, slots
        self._shape = ""  # as last measured
        self._capture_rest_id = 0
        self.stepper = self._new_stepper()

    def perform(self, id: int, task: m.Task) -> m.Done | None:
        """None if the answer comes later."""
        match task:
            case m.Describe(paths, use_mmap) if self._rank % self._config.local_size == 0:
                from launcher.checkpoint.formats.pickle import describe

                return m.Done(id, tensors=[describe(path, use_mmap=use_mmap) for path in paths])
            case m.Measure():
                return m.Done(id, footprint=self._measure(task))
            case m.Allocate():
                return m.Done(id, allocation=self._allocate(task))
            case m.Capture(defer):
                # The others' steps wait for a capture, and can run between the deferred ones.
                self._current().capture(defer=defer or self._config.has_several_models)
            case m.Commit(plan, plain_reads):
                plain_reads |= self._config.has_several_models  # a SIGBUS would end them all
                self._current().commit(plan, self.tasks.reporter(id), plain_reads=plain_reads)
            case m.CheckStorage():
                self._current().check_storage()
            case m.CheckValues():
                finite = self._current().check_values(self.tasks.leave_collectives)
                self.stepper.publish([])
                return m.Done(id, finite=finite, deferred=self._current().deferred)
            case m.CaptureRest():
                self._capture_rest_id = id
                self.capture_due = None if self._rank else time.monotonic() + _HEAD_START
                return None
            case m.Detach():
                self._detach(id)
            case m.Scan(plan):
                self._scan(plan, self.tasks.reporter(id))
            case m.ReadAdapters(plans, config, dtype):
                spec = ModelSpec(config, self._rank, self._config.tp_size)
                self._adapters.read(plans, spec, dtype, self.tasks.reporter(id))
            case m.CheckAdapters(ids):
                return m.Done(id, faulty_adapter=self._adapters.check(ids, self._current().runner))
            case m.DropAdapter(adapter):
                self._adapters.drop(adapter, self.loaded.runner if self.loaded else None)
            case m.Release():
                self._release()
            case m.HandOver(heir):
                self._hand_over(self._slots[heir])
        return m.Done(id)

    def settle_pools(self) -> m.Allocation:
        """Each rank sized its pools before the nodes met. Only what all of them have is used."""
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
        self._front.send(m.Advanced(self._capture_rest_id, 0, 0))  # a sign of life
        if loaded.deferred is None:
            self.capture_due = None
            self._front.send(m.Done(self._capture_rest_id))

    @cached_property
    def _adapters(self) -> "AdapterStore":
        from launcher.worker.adapters import AdapterStore

        return AdapterStore()

    def _new_stepper(self) -> Stepper:
        front, *followers = (SlotChannel(c, self.index) for c in (self._front, *self._followers))
        return Stepper(self._rank, front, followers)

    def _measure(self, task: m.Measure) -> m.Footprint:
        from launcher.worker.footprint import measure

        given = self._config_as_given
        self._config, footprint = measure(task.plan, given, self._device, task.shares, task.lora)
        if footprint.shape != self._shape:  # the scheduler was made for other pools
            self._shape, self.stepper = footprint.shape, self._new_stepper()
        return footprint

    def _allocate(self, task: m.Allocate) -> m.Allocation:
        if self.loaded is not None:
            self._release()
        self.loaded = LoadedModel(
            task.plan,
            self._config,
            self._device,
            mapping=task.mapping,
            kv_tokens=self.stepper.kv_tokens,
            lora=task.lora,
        )
        if self._config.node is None or self._device.group.is_connected:
            self.stepper.attach(self.loaded, self._config)
        return self.loaded.allocation

    def _scan(self, plan: LoadPlan, report: OnProgress) -> None:
        loaded = self.loaded  # none while asleep
        layout = loaded.layout_of_update(plan) if loaded else lay_out(plan, self._device)
        del loaded  # a scan that stalls must not keep the model from being released
        scan(plan, layout, 1 if self._device.shares_cores else self._config.commit_threads, report)

    def _detach(self, id: int) -> None:
        """It leaves the cores to requests half the time, unless a writer is waiting for it."""
        mapped, done, report = self._current().mapped, 0, self.tasks.reporter(id)
        self.tasks.sleep(id, _HEAD_START)
        started = time.monotonic()
        for copied in self._current().detach():
            report(done := done + copied, mapped.nbytes)
            is_busy = any(slot.stepper.busy for slot in tuple(self._slots.values()))
            if is_busy and not mapped.writer_is_waiting():
                self.tasks.sleep(id, time.monotonic() - started)
            started = time.monotonic()

    def _release(self) -> None:
        self._vacate()
        self._device.release_memory()

    def _hand_over(self, heir: "Slot") -> None:
        """The heir has a scheduler of its own, to which every page of the pool is empty."""
        heir.loaded = self._current()
        heir.loaded.mapped.discard()
        heir.stepper.attach(heir.loaded, heir._config)
        self._vacate()

    def _vacate(self) -> None:
        self.loaded = self.capture_due = None
        self.stepper.release()

    def _current(self) -> LoadedModel:
        assert self.loaded is not None
        return self.loaded
