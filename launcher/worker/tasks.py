"""Runs a model's tasks in a rank, on its loop or on threads, and answers the front for each."""

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch

from launcher.ipc import messages as m
from launcher.ipc.channel import Channel
from launcher.tasks.progress import CancelledWorkError
from launcher.worker.weights.commit import OnProgress
from server.core.device import Device
from server.errors import LaunchError

_REPORT_INTERVAL = 0.05

Work = Callable[[], m.Done | None]


class _TaskThread(NamedTuple):
    thread: threading.Thread
    writes: bool  # to the model's storage
    cancelled: threading.Event


class Tasks:
    def __init__(self, front: Channel, device: Device) -> None:
        self._front, self._device = front, device
        self._in_collectives = False
        self._threads: dict[int, _TaskThread] = {}  # by command id

    def run(self, id: int, task: m.Task, work: Work) -> None:
        if isinstance(task, m.Allocate | m.Commit | m.Release | m.HandOver):
            self._stop_writers()
        if isinstance(task, m.BackgroundTask):
            self._start_thread(id, task, work)
        else:
            self._in_collectives = isinstance(task, m.CollectiveTask)
            self._answer(id, task, work)

    def cancel(self, id: int) -> None:
        if id in self._threads:
            self._threads[id].cancelled.set()

    def leave_collectives(self) -> None:
        """From here on, a failure of the running task leaves no other rank waiting."""
        self._in_collectives = False

    def reporter(self, id: int) -> OnProgress:
        """For a background task. Its reports are also where a cancelled one stops."""
        due, cancelled = 0.0, self._threads[id].cancelled

        def report(done: int, total: int) -> None:
            nonlocal due
            if cancelled.is_set():
                raise CancelledWorkError
            if (now := time.monotonic()) >= due or done == total:
                due = now + _REPORT_INTERVAL
                self._front.send(m.Advanced(id, done, total))

        return report

    def sleep(self, id: int, seconds: float) -> None:
        """For a background task. A cancelled one stops here at once."""
        if self._threads[id].cancelled.wait(seconds):
            raise CancelledWorkError

    def _start_thread(self, id: int, task: m.Task, work: Work) -> None:
        def run() -> None:
            self._device.enter_thread()
            self._answer(id, task, work)

        thread = threading.Thread(target=run, daemon=True)
        alive = {key: each for key, each in self._threads.items() if each.thread.is_alive()}
        writes = not isinstance(task, m.Inspection)
        self._threads = alive | {id: _TaskThread(thread, writes, threading.Event())}
        thread.start()

    def _stop_writers(self) -> None:
        """The front has given up on them. Each holds the storage until its next transfer."""
        for each in self._threads.values():
            if each.writes:
                each.cancelled.set()
                each.thread.join()

    def _answer(self, id: int, task: m.Task, work: Work) -> None:
        try:
            with torch.inference_mode():
                done = work()
            if done is not None:
                self._front.send(done)
        except CancelledWorkError:
            pass
        except Exception as error:
            has_peers = self._device.group.size > 1
            if isinstance(task, m.CollectiveTask) and self._in_collectives and has_peers:
                raise  # they may be waiting for this rank, so there is no going on
            report_failure(self._front, id, error)


def report_failure(front: Channel, id: int | None, error: Exception) -> None:
    """Call it while handling the error. With no command's id, the rank cannot go on."""
    message, expected = str(error), isinstance(error, LaunchError)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        message, expected = _out_of_memory(error), True
    elif not expected:
        message = f"{type(error).__name__}: {error}"
    with suppress(ConnectionError):  # the front has gone, and the kernel is about to end us
        front.send(m.Failed(id, message, traceback.format_exc(), expected))


def _out_of_memory(error: Exception) -> str:
    detail = str(error).partition(" Of the allocated")[0]
    return (
        "Out of memory. Lower --mem-fraction-static, --chunked-prefill-size or "
        f"--cuda-graph-max-bs. {detail}"
    )
