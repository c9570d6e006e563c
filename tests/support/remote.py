"""Streams a remote checkpoint, and inspects what was fetched."""

from contextlib import suppress
from pathlib import Path

from launcher.tasks.progress import Progress

HEADER = 64 << 10
WEIGHTS = "model.safetensors"


def stream(snapshot):
    """Fetches it as a start does, but keeps every byte."""
    (opened := snapshot.weights.open_stream(readers=0, window=0)).download(Progress())
    snapshot.make_current()
    return opened.downloader.result()


def has_the_weights_of(snapshot, downloader, folder):
    paths = [
        downloader.plan.staging_paths.get(n, file.path)
        for n, file in enumerate(snapshot.weights.files)
    ]
    ours = [Path(path).read_bytes() for path in paths]
    theirs = [
        (folder / name).read_bytes() for name in snapshot.weights.checkpoints[0].selection.names
    ]
    spans = snapshot.weights.plan.used_spans()
    return all(ours[file][slice(*span)] == theirs[file][slice(*span)] for file, span in spans)


def fetched_bytes(proxy):
    return sum(stop - start for _, (start, stop) in proxy.weight_spans())


def staging_files(server):
    """Those that the front or a rank still holds."""
    links = []
    for pid in (server.process.pid, *(rank.pid for rank in server.ranks())):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                links.append(f"{descriptor} -> {descriptor.readlink()}")
    return [link for link in links if "memfd:launch-server" in link]
