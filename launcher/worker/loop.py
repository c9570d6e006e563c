"""A rank's loop: take what has been sent, then run a step of each model that has work."""

import time
from functools import partial
from typing import TYPE_CHECKING

import torch

from launcher.ipc import messages as m
from launcher.ipc.channel import Channel, Receiver, Sender
from launcher.worker import lean_torch
from launcher.worker.model_worker import Slot
from launcher.worker.tasks import report_failure
from server.platforms.device import DeviceOptions, TorchBackedDevice, open_device

if TYPE_CHECKING:
    from launcher.worker.nodes.relay import Relay


class Worker:
    """A node's first rank hears from the front, and passes on what the others must do too."""

    _config: m.RankConfig
    _device: TorchBackedDevice

    def __init__(
        self,
        rank: int,
        front: Channel,
        peers: list[Channel],
        listener: int | None,
        link: int | None = None,
    ) -> None:
        self._rank, self._front, self._listener, self._link = rank, front, listener, link
        is_first = rank == 0 or link is not None
        self._inbox: Receiver = front if is_first else peers[0]
        self._local_followers = peers if is_first else []
        self._followers: list[Sender] = [*self._local_followers]  # on rank 0, other nodes' too
        self._relay: Relay | None = None
        self._slots: dict[int, Slot] = {}  # each is made when its model is first named

    def run(self) -> None:
        try:
            with torch.inference_mode():
                while True:
                    self._turn()
        except Exception as error:
            report_failure(self._front, None, error)

    def _turn(self) -> None:
        for message in self._inbox.receive(self._time_to_wait()):
            if isinstance(message, m.InSlot):
                self._handle(message.slot, message.message)
            else:
                self._handle(0, message)
        for slot in self._slots.values():
            if slot.stepper.busy:
                slot.stepper.step()
            if slot.capture_due is not None and (start := time.monotonic()) >= slot.capture_due:
                self._handle(slot.index, m.CaptureNext())
                if slot.capture_due is not None and self._is_busy():  # half the time at most
                    slot.capture_due = 2 * time.monotonic() - start

    def _is_busy(self) -> bool:
        return any(slot.stepper.busy for slot in self._slots.values())

    def _time_to_wait(self) -> float | None:
        if self._is_busy():
            return 0
        due = [slot.capture_due for slot in self._slots.values() if slot.capture_due is not None]
        return min(due) - time.monotonic() if due else None

    def _handle(self, index: int, message: m.ForModel | m.Cancel) -> None:
        match message:
            case m.Command(id, m.Start(config)):
                self._forward(message)
                self._start(id, config)
            case m.Command(id, m.Join() as join):
                self._forward(message)
                self._join(id, join)
            case m.Command(id, task):
                self._interrupt_steps(index, message)
                slot = self._slot(index)
                slot.tasks.run(id, task, partial(slot.perform, id, task))
            case m.Cancel(id):
                self._forward(message)
                for slot in self._slots.values():
                    slot.tasks.cancel(id)
            case m.CaptureNext():
                self._interrupt_steps(index, message)
                self._slot(index).capture_next()
            case _:
                self._slot(index).stepper.handle(message)

    def _interrupt_steps(self, index: int, message: m.Command | m.CaptureNext) -> None:
        """Every model's steps share the device and the collectives, so none may be in flight."""
        for slot in self._slots.values():
            slot.stepper.finish_in_flight()
        self._forward(m.in_slot(index, message))

    def _start(self, id: int, config: m.RankConfig) -> None:
        self._config = config
        options = DeviceOptions(
            config.attention_backend,
            self._rank,
            config.tp_size,
            config.base_gpu_id,
            config.dequantize,
            config.tp_size // config.local_size,
        )
        self._device = device = open_device(config.device, options)
        if config.node is None and config.tp_size > 1:
            device.group.connect(config.rendezvous_port, self._listener)
        elif config.node is not None and self._link is not None:
            from launcher.worker.nodes.relay import Relay

            # Not sooner: starting a GPU can hold the GIL, and so the heartbeats, for long.
            self._relay = Relay(config.node, self._link, self._listener)
            self._followers += [self._relay] * (self._rank == 0)
        facts = {"torch": str(torch.__version__), "collectives": device.group.description}
        warnings = lean_torch.warnings() + device.warnings
        self._front.send(m.Done(id, notes=device.notes, warnings=warnings, facts=facts))

    def _join(self, id: int, task: m.Join) -> None:
        from launcher.worker.nodes.collectives import join_group

        assert self._config.node is not None
        join_group(self._device.group, task, self._config.node.port)
        if self._relay is not None and self._rank:
            self._inbox = self._relay.follow_rank_zero(self._front)
        self._front.send(m.Done(id, allocation=self._slot(0).settle_pools()))

    def _slot(self, index: int) -> Slot:
        if index not in self._slots:
            self._slots[index] = Slot(
                index, self._config, self._device, self._front, self._followers, self._slots
            )
        return self._slots[index]

    def _forward(self, message: m.ToRank) -> None:
        is_local = isinstance(message, m.Command) and isinstance(message.task, m.LocalTask)
        for follower in self._local_followers if is_local else self._followers:
            follower.send(message)
