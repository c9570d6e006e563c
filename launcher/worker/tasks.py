"""Runs a model's tasks in a rank, on its loop or on threads, and answers the front for each."""

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from launcher.ipc import messages
from launcher.ipc.channel import Channel
from launcher.tasks.progress import CancelledWorkError
from launcher.worker.weights.commit import OnProgress
from server.core.device import Device
from server.errors import LaunchError

_REPORT_INTERVAL = 0.05
_REPLACES_STORAGE = (
    messages.Allocate
    | messages.Commit
    | messages.CommitReceived
    | messages.Release
    | messages.HandOver
)

TaskFunction = Callable[[], messages.Done | None]


class _TaskThread(NamedTuple):
    thread: threading.Thread
    writes: bool  # to the model's storage
    cancelled: threading.Event


class Tasks:
    def __init__(self, front: Channel, device: Device) -> None:
        self._front, self._device = front, device
        self._in_collectives = False
        self._threads: dict[int, _TaskThread] = {}  # by command id

    def run(self, id: int, task: messages.Task, work: TaskFunction) -> None:
        if isinstance(task, _REPLACES_STORAGE):
            self._stop_writers()
        if isinstance(task, messages.BackgroundTask):
            self._start_thread(id, task, work)
        else:
            self._in_collectives = isinstance(task, messages.CollectiveTask)
            self._answer(id, task, work)

    def cancel(self, id: int) -> None:
        if id in self._threads:
            self._threads[id].cancelled.set()

    def leave_collectives(self) -> None:
        """Note that a failure of the running task can no longer leave another rank waiting."""
        self._in_collectives = False

    def reporter(self, id: int) -> OnProgress:
        """Return a background task's progress callback, which raises if it is cancelled."""
        due, cancelled = 0.0, self._threads[id].cancelled

        def report(done: int, total: int) -> None:
            nonlocal due
            if cancelled.is_set():
                raise CancelledWorkError
            if (now := time.monotonic()) >= due or done == total:
                due = now + _REPORT_INTERVAL
                self._front.send(messages.Advanced(id, done, total))

        return report

    def sleep(self, id: int, seconds: float) -> None:
        """Pause a background task. Raise at once if it is cancelled."""
        if self._threads[id].cancelled.wait(seconds):
            raise CancelledWorkError

    def _start_thread(self, id: int, task: messages.Task, work: TaskFunction) -> None:
        def run() -> None:
            self._device.enter_thread()
            self._answer(id, task, work)

        thread = threading.Thread(target=run, daemon=True)
        alive = {key: entry for key, entry in self._threads.items() if entry.thread.is_alive()}
        writes = not isinstance(task, messages.Inspection)
        self._threads = alive | {id: _TaskThread(thread, writes, threading.Event())}
        thread.start()

    def _stop_writers(self) -> None:
        """Wait for cancelled commits, each of which holds the storage until its next transfer."""
        for entry in self._threads.values():
            if entry.writes:
                entry.cancelled.set()
                entry.thread.join()

    def _answer(self, id: int, task: messages.Task, work: TaskFunction) -> None:
        try:
            with self._device.ops.inference_mode():
                done = work()
            if done is not None:
                self._front.send(done)
        except CancelledWorkError:
            pass
        except Exception as error:
            has_peers = self._device.group.size > 1
            if isinstance(task, messages.CollectiveTask) and self._in_collectives and has_peers:
                raise  # The other ranks may be waiting for this one, so the server must end.
            report_failure(self._front, id, error)


def report_failure(front: Channel, id: int | None, error: Exception) -> None:
    """Send the error that is being handled. An `id` of None means that the rank cannot go on."""
    message, expected = str(error), isinstance(error, LaunchError)
    # Compare by name, since torch may not be imported.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        message, expected = _out_of_memory(error), True
    elif not expected:
        message = f"{type(error).__name__}: {error}"
    with suppress(ConnectionError):  # The front has gone, so the kernel will kill this rank.
        front.send(messages.Failed(id, message, traceback.format_exc(), expected))


def _out_of_memory(error: Exception) -> str:
    detail = str(error).partition(" Of the allocated")[0]
    return (
        "Out of memory. Lower --mem-fraction-static, --chunked-prefill-size or "
        f"--cuda-graph-max-bs. {detail}"
    )
