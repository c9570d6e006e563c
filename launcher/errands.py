"""`--dry-run` and `--download-only`: the work that needs neither a rank nor a port."""

import asyncio

from launcher.boot import settle_defaults
from launcher.caches import cache_dir
from launcher.checkpoint.report import dry_run_report
from launcher.checkpoint.resolve import Checkpoint, resolve
from launcher.display import show_progress
from launcher.host import available_memory
from launcher.logs import logging_to_stderr
from launcher.modes import choose_mode
from launcher.orchestrator import Orchestrator, Phase, in_thread
from launcher.settings import Settings
from launcher.timeline import Timeline


def run_errand(settings: Settings) -> None:
    settings = settle_defaults(settings)
    with logging_to_stderr(settings):
        checkpoint = resolve(settings, cache_dir(settings), refresh=settings.download_only)
        if settings.download_only:
            asyncio.run(_download(settings, checkpoint))
            print(checkpoint.folder)
            return
        mode, reason = choose_mode(settings, checkpoint, available_memory())
        print(dry_run_report(checkpoint, settings, settings.device))
        print(f"Mode: {mode} ({reason})")


async def _download(settings: Settings, checkpoint: Checkpoint) -> None:
    timeline = Timeline()
    async with show_progress(timeline, settings), Orchestrator(timeline) as phases:
        phases.start(Phase("download", "io", lambda p: in_thread(checkpoint.download, p)))
        if settings.verify_checksums:
            check = Phase("checksums", "io", lambda p: in_thread(checkpoint.verify_checksums, p))
            phases.start(check, after=("download",))
        await phases.finish()
