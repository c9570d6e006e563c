"""The real lifecycle over two real ranks, forked from a process that has torch imported.

They start in a fraction of a second, so each fault can have a server of its own.
"""

import asyncio
import functools
import gc
import multiprocessing
import socket
import time
from contextlib import ExitStack, asynccontextmanager
from pkgutil import resolve_name

from launcher import Settings, host
from launcher.cluster.interface import Cluster
from launcher.ipc.rank_group import RankGroup
from launcher.ipc.spawn import RankProcess
from launcher.lifecycle.model_set import ModelSet
from launcher.settings.device_defaults import apply_device_defaults
from launcher.wiring import model_set_options
from launcher.worker import loop, model_worker
from server.core.protocol import Sampling

_MODEL = "launcher.worker.loaded_model.LoadedModel"
POINTS = {
    "import": "launcher.worker.loop.open_device",
    "describe": "launcher.checkpoint.formats.pickle.describe",
    "allocate": f"{_MODEL}.__init__",
    "capture": f"{_MODEL}.capture",
    "commit": f"{_MODEL}.commit",
    "read": "launcher.worker.weights.readers.Reader.read",
    "storage": f"{_MODEL}.check_storage",
    "values": f"{_MODEL}.check_values",  # before the canary's first collective
    "canary": "launcher.worker.verification.canary.Canary.check_graph",  # between two collectives
    "content": "launcher.worker.verification.verify.check_content",  # after the last
    "detach": f"{_MODEL}.detach",
    "scan": "launcher.worker.model_worker.scan",
    "release": "launcher.worker.model_worker.ModelWorker._release",
}


class Faults:
    """Each fault is a file, which the rank takes when it comes to that point."""

    def __init__(self, folder):
        self.folder = folder

    def arm(self, point, rank, action="raise"):
        """`raise` and `hang` strike once. `crawl` slows every call until it is cleared."""
        (self.folder / f"{point}-{rank}-{action}").touch()

    def pending(self):
        return sorted(path.name for path in self.folder.iterdir())

    def clear(self):
        for path in self.folder.iterdir():
            path.unlink()

    def install(self, rank):
        for point, dotted in POINTS.items():
            owner, _, name = dotted.rpartition(".")
            owner = resolve_name(owner)
            setattr(owner, name, self._wrap(f"{point}-{rank}", getattr(owner, name)))

    def _wrap(self, stem, function):
        def wrapper(*args, **kwargs):
            if self._take(f"{stem}-raise"):
                raise RuntimeError(f"struck at {stem}")
            if self._take(f"{stem}-hang"):
                time.sleep(3600)
            if (self.folder / f"{stem}-crawl").exists():
                time.sleep(0.5)
            return function(*args, **kwargs)

        return wrapper

    def _take(self, name):
        try:
            (self.folder / name).unlink()
        except FileNotFoundError:
            return False
        return True


def _run_rank(rank, faults, front, peer, listener):
    gc.freeze()  # as a real rank does
    model_worker._HEAD_START = 0
    faults.install(rank)
    loop.Worker(rank, front.detach(), [peer.detach()], None if rank else listener.detach()).run()
    time.sleep(3600)


class _Process:
    """As much of `Popen` as the front uses."""

    def __init__(self, *args):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "pytest"])
        self._process = context.Process(target=_run_rank, args=args, daemon=True)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self):
        self._process.join()
        return self._process.exitcode


@asynccontextmanager
async def two_ranks(folder, faults, **settings):
    """Yield a model set that has yet to start. `folder` may map several names to folders."""
    settings = {"device": "cpu", "tp_size": 2, "max_total_tokens": 1024} | settings
    key = "models" if isinstance(folder, dict) else "model_path"
    settings = apply_device_defaults(Settings(**{key: folder}, **settings))
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        ranks = []
        for rank, peer in enumerate(socket.socketpair()):
            ours, theirs = socket.socketpair()
            with peer, theirs:
                process = _Process(rank, faults, theirs, peer, listener)
            stack.callback(process.wait)
            stack.callback(process.kill)
            ranks.append(RankProcess(process, stack.enter_context(ours)))
        options = model_set_options(settings, 8 << 30, listener.getsockname()[1])
        server = ModelSet(options, RankGroup(ranks, host.now()), Cluster(), host.now())
        server.pids = [rank.process.pid for rank in ranks]
        await server.group.connect(server.fail)
        try:
            async with asyncio.timeout(30):
                yield server
        finally:
            await server.close()


def only_model(server):
    (model,) = server.models.values()
    return model


def on_a_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


async def generate(model, prompt):
    """Four greedy tokens."""
    outputs = asyncio.Queue()
    async with model.use() as served:
        served.engine.submit(prompt, Sampling(max_new_tokens=4, temperature=0), outputs.put_nowait)
    return [(await outputs.get()).token for _ in range(4)]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
