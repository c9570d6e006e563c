"""`--dry-run` and `--download-only`: the work that needs neither a rank nor a port."""

import asyncio
import logging
from functools import partial
from typing import TYPE_CHECKING

from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.report import dry_run_report
from launcher.checkpoint.resolve import resolve
from launcher.checkpoint.snapshot import Snapshot
from launcher.loading.modes import check_memory, choose_mode
from launcher.loading.options import LoadOptions
from launcher.tasks.display import show_progress
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Timeline
from server.errors import LaunchError

if TYPE_CHECKING:
    from launcher.checkpoint.adapters.folder import AdapterFolder

logger = logging.getLogger(__name__)


def download_only(
    source: CheckpointOptions, stall_timeout: float, *, verify_checksums: bool, log_format: str
) -> None:
    checkpoint = _resolve_with_tokenizer(source)
    adapters = _open_adapters(checkpoint)
    asyncio.run(_download(checkpoint, adapters, stall_timeout, verify_checksums, log_format))
    checkpoint.make_current()
    print(checkpoint.folder)


def dry_run(source: CheckpointOptions, options: LoadOptions) -> None:
    checkpoint = _resolve_with_tokenizer(source)
    adapters = _open_adapters(checkpoint)
    mode, reason = choose_mode(options, checkpoint)
    if options.verify_checksums and checkpoint.weights.missing_bytes:
        logger.warning("No checksum was compared: the weights have not been downloaded")
    elif options.verify_checksums:
        checkpoint.weights.verify_checksums(Progress())
    print(dry_run_report(checkpoint))
    for adapter in adapters:
        print(f"{'adapter':<17}{adapter.describe()}")
    print(f"Mode: {mode} ({reason})")
    try:
        check_memory(options, checkpoint)
    except LaunchError as error:  # only a warning: the model may be meant for another machine
        logger.warning("On this machine: %s", error)


def _resolve_with_tokenizer(source: CheckpointOptions) -> Snapshot:
    checkpoint = resolve(source)
    checkpoint.load_tokenizer()  # a broken tokenizer would fail a start, so it fails here too
    return checkpoint


def _open_adapters(checkpoint: Snapshot) -> list["AdapterFolder"]:
    if (lora := checkpoint.options.lora) is None:
        return []
    from launcher.checkpoint.adapters.folder import open_listed

    return open_listed(checkpoint, lora.paths)[0]


async def _download(
    checkpoint: Snapshot,
    adapters: list["AdapterFolder"],
    stall_timeout: float,
    verify_checksums: bool,
    log_format: str,
) -> None:
    timeline = Timeline()

    async def watch() -> None:
        while True:
            await asyncio.sleep(0.25)
            timeline.check_progress(stall_timeout)

    async with show_progress(timeline, log_format), Orchestrator(timeline) as phases:
        phases.guard(watch())
        download = partial(in_thread, checkpoint.weights.download)
        phases.start(Phase("download", "io", download, deadline=Deadline.PROGRESS))
        for adapter in adapters:
            name, fetch = f"adapter {adapter.name}", partial(in_thread, adapter.fetch)
            phases.start(Phase(name, "io", fetch, deadline=Deadline.PROGRESS))
        if verify_checksums:
            check = Phase(
                "checksums", "io", lambda p: in_thread(checkpoint.weights.verify_checksums, p)
            )
            phases.start(check, after=("download",))
        await phases.finish()
