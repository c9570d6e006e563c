"""A rank's main loop: handle any messages, then run a step of each model that has work."""

import gc
import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from launcher.ipc import messages
from launcher.ipc.channel import Channel, Receiver, Sender
from launcher.worker.memory import MemoryReporter
from launcher.worker.model_worker import ModelWorker
from launcher.worker.tasks import report_failure
from server.core.device import Device
from server.core.protocol import Abort, FlushCache, Submit
from server.engine.batch import EncodeSlice, SchedulerOutput
from server.platforms.device import DeviceOptions, open_device

if TYPE_CHECKING:
    from launcher.worker.nodes.relay import Relay


class Worker:
    """A node's first rank receives from the front, and forwards to the other ranks."""

    _configs: list[messages.RankConfig]
    _device: Device

    def __init__(
        self,
        rank: int,
        front_descriptor: int,
        peer_descriptors: list[int],
        listener: int | None,
        link: int | None = None,
    ) -> None:
        front, peers = Channel(front_descriptor), list(map(Channel, peer_descriptors))
        self._rank, self._front, self._listener, self._link = rank, front, listener, link
        is_first = rank == 0 or link is not None
        self._inbox: Receiver = front if is_first else peers[0]
        self._local_followers = peers if is_first else []
        self._followers: list[Sender] = [*self._local_followers]  # on rank 0, also the other nodes
        self._relay: Relay | None = None
        self._models: dict[int, ModelWorker] = {}  # by index, made at the first message for each
        self._contexts = ExitStack()
        self._memory = MemoryReporter(front)

    def run(self) -> None:
        try:
            with self._contexts:
                while True:
                    self._run_once()
                    self._memory.poll()
        except Exception as error:
            report_failure(self._front, None, error)

    def _run_once(self) -> None:
        for message in self._inbox.receive(self._time_to_wait()):
            if isinstance(message, messages.ModelEnvelope):
                self._handle(message.model_index, message.message)
            else:
                self._handle(0, message)
        for model in self._models.values():
            if model.stepper.busy:
                model.stepper.step()
            if model.capture_due is not None and (start := time.monotonic()) >= model.capture_due:
                self._handle(model.index, messages.CaptureNext())
                # Captures get at most half of the time while requests are running.
                if model.capture_due is not None and self._is_busy():
                    model.capture_due = 2 * time.monotonic() - start
            if model.prefixes and not self._rank and model.prefixes.poll(is_busy=self._is_busy()):
                model.stepper.publish([])

    def _is_busy(self) -> bool:
        return any(model.stepper.busy for model in self._models.values())

    def _time_to_wait(self) -> float | None:
        if self._is_busy():
            return 0
        models = self._models.values()
        due = [model.capture_due for model in models if model.capture_due]
        due += filter(None, (model.prefixes.poll_due for model in models if model.prefixes))
        return min(due) - time.monotonic() if due else None

    def _handle(self, index: int, message: messages.ModelMessage | messages.Cancel) -> None:
        match message:
            case messages.Command(id, messages.Start(configs)):
                self._forward(index, message)
                self._start(id, configs)
            case messages.Command(id, messages.Join() as join):
                self._forward(index, message)
                self._join(id, join)
            case messages.Command(id, task):
                self._interrupt_steps(index, message)
                model = self._model(index)
                model.tasks.run(id, task, partial(model.perform, id, task))
            case messages.Cancel(id):
                self._forward(index, message)
                for model in self._models.values():
                    model.tasks.cancel(id)
            case messages.CaptureNext():
                self._interrupt_steps(index, message)
                self._model(index).capture_next()
            case Submit() | Abort() | FlushCache() | SchedulerOutput() | EncodeSlice():
                self._model(index).stepper.handle(message)
            case _:
                prefixes = self._model(index).prefixes
                assert prefixes is not None
                prefixes.execute(message)

    def _interrupt_steps(
        self, index: int, message: messages.Command | messages.CaptureNext
    ) -> None:
        """Finish every model's step, since they share the device and collectives, and forward."""
        self._memory.expect_change()
        for model in self._models.values():
            model.stepper.finish_in_flight()
        self._forward(index, message)

    def _start(self, id: int, configs: list[messages.RankConfig]) -> None:
        self._configs, config = configs, configs[0]
        options = DeviceOptions(
            config.attention_backend,
            self._rank,
            config.tp_size,
            config.base_gpu_id,
            config.dequantize,
            config.tp_size // config.local_size,
        )
        self._device = device = open_device(config.device, options)
        self._memory.device = device
        self._contexts.enter_context(device.ops.inference_mode())
        if config.node is None:
            device.group.connect(config.rendezvous_port, self._listener)
        elif self._link is not None:
            from launcher.worker.nodes.relay import Relay

            # Only now, since starting a GPU can hold the GIL, and so stop the heartbeats, for long.
            self._relay = Relay(config.node, self._link, self._listener)
            if self._rank == 0:
                self._followers.append(self._relay)
        gc.freeze()  # The imports are over.
        gc.enable()
        facts, warnings = dict(device.group.facts), device.warnings
        self._front.send(messages.Done(id, notes=device.notes, warnings=warnings, facts=facts))

    def _join(self, id: int, task: messages.Join) -> None:
        from launcher.worker.nodes.collectives import join_group

        node = self._configs[0].node
        assert node is not None
        report = join_group(self._device.group, task, node.port)
        if self._relay is not None and self._rank:
            self._inbox = self._relay.follow_rank_zero(self._front)
        self._front.send(messages.Done(id, notes=report.notes, warnings=report.warnings))

    def _model(self, index: int) -> ModelWorker:
        if index not in self._models:
            self._models[index] = ModelWorker(
                index,
                self._configs[index],
                self._device,
                self._front,
                self._followers,
                self._models,
            )
        return self._models[index]

    def _forward(self, index: int, message: messages.ModelMessage | messages.Cancel) -> None:
        is_local = isinstance(message, messages.Command) and isinstance(
            message.task, messages.LocalTask
        )
        for follower in self._local_followers if is_local else self._followers:
            follower.send(messages.for_model(index, message))
