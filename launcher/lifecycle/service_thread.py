"""Runs a service on a thread with its own event loop, for `launch` and `Engine`."""

import atexit
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from server.errors import LaunchError

if TYPE_CHECKING:
    import asyncio

    from launcher.lifecycle.service import Service

T = TypeVar("T")

_POLL_SECONDS = 0.1


class ServiceThread:
    """The thread also spawns the ranks: the kernel kills a rank when its parent thread ends."""

    service: "Service"  # once it is ready

    def __init__(self, open_service: Callable[[], AbstractContextManager["Service"]]) -> None:
        self.ready: Future[None] = _uncancellable()  # holds the error of a failed start
        self.ended: Future[None] = _uncancellable()  # set once the ranks are reaped
        self._open_service = open_service
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="launch-server", daemon=True)

    def start(self) -> None:
        atexit.register(self.close)
        self._thread.start()

    def stop(self, *, drain: bool) -> None:
        """Ask the service to stop. This takes no lock, so a finalizer may call it."""
        self._is_stopping = True
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.service.stop, drain)

    def close(self) -> None:
        """Stop without draining, and wait until nothing is left."""
        self.stop(drain=False)
        if self._thread.is_alive():
            self._thread.join()

    def run(
        self, work: Callable[[], Coroutine[Any, Any, T]], poll: Callable[[], object] = lambda: None
    ) -> T:
        """Run `work` on the service's loop, and wait for it. Ctrl-C cancels it.

        `poll` is called on the caller's thread meanwhile. Raises `LaunchError` if the service ends.
        """
        import asyncio

        self._check_running()
        assert self._loop is not None
        coroutine = work()
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:  # the loop has just closed
            coroutine.close()
            raise self._cause_of_end() from None
        finished = threading.Event()
        try:
            future.add_done_callback(lambda _: finished.set())
            while not finished.wait(_POLL_SECONDS):
                self._check_running()
                poll()
        finally:
            future.cancel()
            if self.ended.done():  # The loop may have closed before it started the coroutine.
                coroutine.close()
        if future.cancelled():
            raise self._cause_of_end()
        return future.result()

    def _check_running(self) -> None:
        if self.ended.done():
            raise self._cause_of_end()
        if not (self._thread.is_alive() or self.ended.done()):
            raise LaunchError("An engine cannot be used after a fork. Make it in this process.")

    def _cause_of_end(self) -> LaunchError:
        """Make a new error each time, since a kept one's traceback would keep its callers alive."""
        return LaunchError(str(self.ended.exception() or "The engine has been shut down."))

    def _run(self) -> None:
        try:
            with self._open_service() as self.service:
                import asyncio  # only now that the ranks are spawned

                asyncio.run(self._serve())
            if not self.ready.done():
                self.ready.set_exception(LaunchError("Stopped before it was ready."))
            self.ended.set_result(None)
        except BaseException as error:
            if not self.ready.done():
                self.ready.set_exception(error)
            self.ended.set_exception(error)
        finally:
            atexit.unregister(self.close)

    async def _serve(self) -> None:
        import asyncio

        self._loop = asyncio.get_running_loop()
        if not self._is_stopping:  # A later `stop` finds the loop.
            await self.service.run(on_ready=lambda: self.ready.set_result(None))


def _uncancellable() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
