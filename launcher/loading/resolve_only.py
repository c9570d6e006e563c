"""`--dry-run` and `--download-only`: the jobs that need neither a rank nor a port."""

import asyncio
import logging
from functools import partial

from launcher.checkpoint.adapters.folder import AdapterFolder, open_listed
from launcher.checkpoint.report import dry_run_report
from launcher.checkpoint.resolve import resolve
from launcher.checkpoint.snapshot import Snapshot
from launcher.loading.graphs import DOWNLOAD_ONLY
from launcher.loading.modes import check_memory, choose_mode
from launcher.loading.options import LoadOptions, ModelOptions
from launcher.tasks.display import log_bottleneck, show_progress
from launcher.tasks.monitor import LoadMonitor
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Operation, Timeline
from server.errors import LaunchError

logger = logging.getLogger(__name__)


def download_only(options: ModelOptions, log_format: str) -> None:
    snapshot, adapters = _resolve_everything(options)
    asyncio.run(_download(snapshot, adapters, options.load, log_format))
    snapshot.make_current()
    if snapshot.tower_error:
        logger.warning("The model will serve text, but no images. %s", snapshot.tower_error)
    print(snapshot.folder)


def dry_run(options: ModelOptions) -> None:
    snapshot, adapters = _resolve_everything(options)
    mode, reason = choose_mode(options.load, snapshot.weights)
    if options.load.verify_checksums and snapshot.weights.missing_bytes:
        logger.warning("No checksum was compared: the weights have not been downloaded")
    elif options.load.verify_checksums:
        snapshot.weights.verify_checksums(Progress())
        if snapshot.tower and not snapshot.tower.missing_bytes:
            snapshot.tower.verify_checksums(Progress())
    print(dry_run_report(snapshot))
    for adapter in adapters:
        print(f"{'adapter':<17}{adapter.describe()}")
    print(f"Mode: {mode} ({reason})")
    try:
        check_memory(options.load, snapshot)
        snapshot.weights.check_can_describe()
    except LaunchError as error:  # The model may be meant for another machine.
        logger.warning("On this machine: %s", error)


def _resolve_everything(options: ModelOptions) -> tuple[Snapshot, list[AdapterFolder]]:
    snapshot, lora = resolve(options.checkpoint), options.checkpoint.lora
    snapshot.load_tokenizer()  # A broken tokenizer would fail a start, so it fails here too.
    return snapshot, open_listed(snapshot, lora.paths.items())[0] if lora else []


async def _download(
    snapshot: Snapshot, adapters: list[AdapterFolder], options: LoadOptions, log_format: str
) -> None:
    timeline, weights = Timeline(), snapshot.weights

    async def fetch_adapters(progress: Progress) -> None:
        for adapter in adapters:
            await in_thread(adapter.fetch, progress)

    async def fetch_tower(progress: Progress) -> None:
        assert snapshot.tower is not None
        fetch = partial(snapshot.tower.fetch, verify_checksums=options.verify_checksums)
        await in_thread(fetch, progress)

    async def watch_for_stall() -> None:
        while True:
            await asyncio.sleep(0.25)
            timeline.check_progress(options.watchdog_timeout)

    checksums = Phase("io", partial(in_thread, weights.verify_checksums))
    phases = {
        "download": Phase("io", partial(in_thread, weights.download), Deadline.PROGRESS),
        "tower": Phase("io", fetch_tower, Deadline.PROGRESS) if snapshot.tower else None,
        "adapters": Phase("io", fetch_adapters, Deadline.PROGRESS) if adapters else None,
        "checksums": checksums if options.verify_checksums else None,
    }
    orchestrator = Orchestrator(timeline, Operation.START, DOWNLOAD_ONLY)
    monitor = LoadMonitor(timeline, [], {})
    monitor.begin(Operation.START)
    async with show_progress(timeline, monitor, log_format), orchestrator:
        orchestrator.guard(watch_for_stall())
        orchestrator.start(phases)
    log_bottleneck(monitor.report())
