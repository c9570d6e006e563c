"""The weights of one snapshot. The loading phases call this to download, check and prefetch."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from launcher.checkpoint.checkpoint import Checkpoint, as_launch_error
from launcher.checkpoint.draft import join_plans
from launcher.checkpoint.plan import Format, LoadPlan, StoredTensor, WeightFile
from launcher.checkpoint.prefetch import ByteRange, planned_ranges, prefetch
from launcher.checkpoint.sources.checksums import verify_checksums
from launcher.tasks.progress import Progress
from server.platforms.platform import require_torch

if TYPE_CHECKING:
    from launcher.checkpoint.streaming.stream import WeightStream


class WeightSet:
    """The served checkpoint and then the draft model's, if there is one, loaded as one plan.

    This is the mutable part of a snapshot. Where the bytes are can change (remote, cached or in
    memory), but which bytes they are cannot. Every method that touches a file blocks.
    """

    def __init__(self, checkpoints: list[Checkpoint]) -> None:
        self.checkpoints = checkpoints
        self._joined: tuple[list[LoadPlan], LoadPlan] | None = None  # the parts, and the result

    @property
    def plan(self) -> LoadPlan | None:
        """The plan of all checkpoints, or None until every pickle has been described."""
        parts = [checkpoint.plan for checkpoint in self.checkpoints if checkpoint.plan]
        if len(parts) < len(self.checkpoints):
            return None
        if len(parts) == 1:
            return parts[0]
        if self._joined is None or self._joined[0] != parts:
            self._joined = parts, join_plans(*parts)
        return self._joined[1]

    @property
    def files(self) -> tuple[WeightFile, ...]:
        return tuple(file for checkpoint in self.checkpoints for file in checkpoint.files)

    @property
    def format(self) -> Format:
        return self.checkpoints[0].format

    @property
    def missing_bytes(self) -> int:
        return sum(checkpoint.missing_bytes for checkpoint in self.checkpoints)

    @property
    def can_stream(self) -> bool:
        """Whether the ranks can read the served checkpoint during its download."""
        served, *drafts = self.checkpoints
        # A draft is downloaded whole before the stream starts, and must already have its plan.
        return served.can_stream and all(draft.plan and served.missing_bytes for draft in drafts)

    @property
    def undescribed(self) -> tuple[WeightFile, ...]:
        """The pickled files whose tensors a rank has yet to list."""
        pending = (checkpoint for checkpoint in self.checkpoints if checkpoint.plan is None)
        return tuple(file for checkpoint in pending for file in checkpoint.files)

    def check_can_describe(self) -> None:
        """Refuse pickled files if torch is not installed."""
        if pickles := self.undescribed:
            require_torch(f"The pickled file {pickles[0].path}", "convert it to safetensors")

    def describe(self, tensors: list[list[StoredTensor]], progress: Progress | None = None) -> None:
        """Finish the plan, given the tensors that a rank found in each of `undescribed`."""
        for checkpoint in self.checkpoints:
            if checkpoint.plan is None:
                count = len(checkpoint.files)
                checkpoint.describe(tensors[:count], progress or Progress())
                tensors = tensors[count:]

    def download(self, progress: Progress) -> None:
        for checkpoint in reversed(self.checkpoints):  # the draft is small, so it goes first
            checkpoint.download(progress)

    def open_stream(self, *, readers: int, window: int) -> "WeightStream":
        from launcher.checkpoint.streaming.stream import WeightStream

        return WeightStream(self, readers=readers, window=window)

    def verify_checksums(self, progress: Progress) -> None:
        with as_launch_error():
            for checkpoint in self.checkpoints:
                files = dict(zip(checkpoint.selection.names, checkpoint.files, strict=True))
                verify_checksums(checkpoint.repository, files, checkpoint.converted_files, progress)

    def prefetch(
        self,
        progress: Progress,
        *,
        threads: int,
        window: int,
        consumed: Callable[[], int],
        ranks: range | None = None,
    ) -> None:
        """Read the bytes that `ranks` need into the page cache. Without a plan, read all."""
        if plan := self.plan:
            ranges = planned_ranges(plan, ranks)
        else:
            ranges = [ByteRange(file.path, 0, file.size) for file in self.files]
        prefetch(ranges, progress, threads=threads, window=window, consumed=consumed)

    def check_unchanged(self) -> None:
        """Raise `LaunchError` if a weight file has changed or vanished since it was planned."""
        for checkpoint in self.checkpoints:
            checkpoint.check_unchanged()

    def keep_cached(self) -> None:
        """Mark the cached files as just used, so that a download that starts now evicts none."""
        for checkpoint in self.checkpoints:
            checkpoint.locate_files()

    def release(self) -> None:
        """Free the files that were downloaded into memory. The next load downloads them again."""
        for checkpoint in self._with_tower():
            checkpoint.release()

    def drop_cache(self) -> None:
        """Evict the weight files from the page cache."""
        for checkpoint in self._with_tower():
            for file in checkpoint.local_files:
                with suppress(OSError), open(file.path, "rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _with_tower(self) -> list[Checkpoint]:
        return [*self.checkpoints, *filter(None, [self.checkpoints[0].tower])]
