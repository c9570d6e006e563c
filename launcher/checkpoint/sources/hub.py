"""A model on the hub, at one commit. `locate` imports this only if the cache is not enough.

Files reach the cache in two ways, and neither can replace the other:
- `fetch` calls `hf_hub_download`, which is the library's only public way to use Xet. It takes no
  byte range, and writes to a private temporary file, so nothing can be read until it returns.
- A stream sends HTTP range requests in order of use, so that the ranks commit during the download.
  The hub answers those through its CDN, without Xet.
"""

import errno
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.sources.cache_files import file_lock, shared_lock
from launcher.checkpoint.sources.hub_cache import HubCache
from launcher.checkpoint.sources.hub_client import HubClient, root_cause, status_of
from launcher.checkpoint.sources.remote import RemoteRepository
from launcher.checkpoint.sources.retry import redact
from launcher.checkpoint.sources.small_files import select_small_files
from launcher.checkpoint.streaming.staging import CacheStagingFile, FileProgress, bytes_written
from launcher.checkpoint.threads import IO_THREADS, map_threads
from launcher.tasks.progress import CancelledWorkError, Progress
from server.errors import LaunchError
from server.layers.parameters import Span

logger = logging.getLogger(__name__)

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def open_remote(
    name: str, options: CheckpointOptions, revision: str, small_files: str
) -> RemoteRepository:
    cache = HubCache(name, options.download_dir)
    repository = HubRepository(cache, revision, must_cache=options.must_cache)
    logger.info("Using %s at commit %s from the hub", name, repository.commit)
    names = select_small_files(repository.files, small_files)
    if repository.has_cache:
        repository.fetch(names, Progress())
    else:
        repository.preload_small_files(names)
    return repository


class HubRepository(RemoteRepository):
    """Shares the library's cache, which holds whole files. A read-only cache is not filled."""

    commit: str

    def __init__(self, cache: HubCache, revision: str, *, must_cache: bool) -> None:
        super().__init__(cache.model, cache.root, must_cache=must_cache)
        self._cache, self._revision, self._client = cache, revision, HubClient(cache.model)
        with self._explain_errors():
            self.commit = self._client.commit(revision)
            self.files = cache.listing(self.commit) or self._client.files(self.commit)
        self._commit_folder = cache.commit_folder(self.commit)
        self.has_cache = must_cache or cache.is_writable()
        if not self.has_cache:
            logger.warning("%s cannot be written, so the model is not kept", cache.root)

    @property
    def folder(self) -> Path:
        return self._commit_folder if self.has_cache else super().folder

    @property
    def supports_ranges(self) -> bool:
        return self._client.supports_ranges

    def names(self) -> list[str]:
        return sorted({"".join(name.partition("/")[:2]) for name in self.files})

    def names_in(self, subfolder: str) -> list[str]:
        return [name for name in self.files if os.path.dirname(name) == subfolder]

    def has(self, name: str) -> bool:
        return name in self.files

    def size(self, name: str) -> int:
        return self.files[name].size

    def sha256(self, name: str) -> str | None:
        return self.files[name].lfs_sha256

    def cached_path(self, name: str) -> Path | None:
        if not os.path.isfile(path := self._commit_folder / name):
            return None
        return None if self._cache.is_damaged(path, name, self.files[name]) else path

    def read(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        with self._explain_errors(name):
            yield from self._client.read(self.commit, name, self.size(name), start, stop)

    def wanted_spans(self, name: str) -> list[Span]:
        return [(0, self.size(name))] if self.has_cache else super().wanted_spans(name)

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        if not self.has_cache:
            super().fetch(names, progress)
            return
        missing = [name for name in names if not self.is_local(name)]
        progress.total = progress.done + sum(map(self.size, missing))
        map_threads(partial(self._download_whole, progress), missing, IO_THREADS, progress)

    def reserve(self, name: str, progress: Progress, stack: ExitStack) -> CacheStagingFile | None:
        if not self.has_cache:
            return None
        file, blobs = self.files[name], self._cache.blobs
        with ExitStack() as cleanup:
            cleanup.enter_context(self._lock(name, progress))
            if (blobs / file.blob).exists() and not self.is_local(name):  # from another commit
                self._link(name)
            if self.is_local(name):
                return None
            blobs.mkdir(parents=True, exist_ok=True)
            others = blobs.glob("*.incomplete")
            reserved = sum(path.stat().st_size - bytes_written(path) for path in others)
            if file.size + reserved > shutil.disk_usage(blobs).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            path = blobs / f"{file.blob}.{os.urandom(4).hex()}.incomplete"
            cleanup.callback(path.unlink, missing_ok=True)
            staging = CacheStagingFile(file.size, path, partial(self._publish, name, path))
            stack.enter_context(cleanup.pop_all())
            return staging

    def make_current(self, *, replace: bool) -> None:
        if not self.has_cache:
            return
        try:
            self._cache.save_listing(self.commit, self.files)
            if replace or self._cache.commit(self._revision) is None:
                self._cache.save_commit(self._revision, self.commit)
        except OSError as error:
            if self._must_cache:
                raise LaunchError(self.explain_cache_error(error)) from error
            logger.warning("The next start will ask the hub again: %s", error)

    def _download_whole(self, progress: Progress, name: str) -> None:
        with self._explain_errors(name), self._lock(name, progress, self.size(name)) as counter:
            download = partial(
                hf_hub_download,
                self._cache.model,
                name,
                revision=self.commit,
                cache_dir=self._cache.root,
                endpoint=self._client.endpoint,
                tqdm_class=_silent_bar(counter),
            )
            if not self.is_local(name):
                path = Path(str(self._client.retry(download)))
                self._cache.save_record(path, name, self.files[name])
            counter.advance(self.size(name))

    def _publish(self, name: str, path: Path) -> None:
        self._cache.save_record(path, name, self.files[name])
        path.replace(self._cache.blobs / self.files[name].blob)
        self._link(name)

    def _link(self, name: str) -> None:
        link = self._commit_folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(self._cache.blobs / self.files[name].blob, link.parent))

    @contextmanager
    def _lock(self, name: str, progress: Progress, limit: int = 0) -> Iterator[FileProgress]:
        """Lock a file's download, and delete what a killed download has left behind.

        A running `hf_hub_download` leaves the same files, so first wait for the library's lock.
        """
        file, cache = self.files[name], self._cache
        blob, partials = cache.blobs / file.blob, f"{file.blob}.*.incomplete"
        counter = FileProgress(progress, cache.blobs, partials, limit)
        library_lock, on_poll = cache.locks / f"{file.blob}.lock", counter.follow_other_download
        with file_lock(library_lock.with_suffix(".launch-server.lock"), on_poll):
            if not self.is_local(name):
                with shared_lock(library_lock, on_poll) as is_locked:
                    if not self.is_local(name):
                        (self._commit_folder / name).unlink(missing_ok=True)
                    if blob.exists() and cache.is_damaged(blob, name, file):
                        blob.unlink()
                    for path in cache.blobs.glob(partials) if is_locked else ():
                        path.unlink(missing_ok=True)
                    if is_locked and not os.access(library_lock, os.W_OK):  # another user's
                        library_lock.unlink(missing_ok=True)
            yield counter

    @contextmanager
    def _explain_errors(self, name: str | None = None) -> Iterator[None]:
        try:
            yield
        except (CancelledWorkError, LaunchError):
            raise
        except Exception as error:  # the library's HTTP client, and so its errors, vary by version
            # Drop the cause, so that no traceback shows a signed URL.
            raise LaunchError(redact(self._explain(root_cause(error), name))) from None

    def _explain(self, error: BaseException, name: str | None) -> str:
        model, hub, status = self._cache.model, self._client.endpoint, status_of(error)
        subject = f"{name} of {model}" if name else model
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{model} is gated. Accept its terms at {hub}/{model}, "
                "and set HF_TOKEN to a token of that account."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{model} has no revision {self._revision!r}. Check --revision."
        if isinstance(error, errors.HFValidationError) or (status in (401, 404) and not name):
            return (
                f"{model} is neither a folder here nor a model at {hub}. "
                "Check the spelling; for a private model, set HF_TOKEN."
            )
        if status in (401, 403):
            return (
                f"{hub} denies access to {subject} (HTTP {status}). "
                "Check the name, and set HF_TOKEN to a token that may read it."
            )
        if status:
            return f"{hub} answered HTTP {status} for {subject}. Try again later."
        if isinstance(error, OSError) and (error.filename or error.errno in _DISK_ERRORS):
            return self.explain_cache_error(error)
        if isinstance(error, UnicodeEncodeError) or type(error).__name__ == "LocalProtocolError":
            # The client's own message would quote the token.
            return f"No request for {subject} can be made. Check HF_TOKEN for stray characters."
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return (
            f"{subject} cannot be fetched from {hub}: {cause}. "
            "Check the network and HF_ENDPOINT, or give a local folder."
        )


def _silent_bar(counter: FileProgress) -> type[tqdm]:
    """Return a progress bar class that only counts. The library reports bytes in no other way."""

    class SilentBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: float = 1) -> None:
            counter.advance(int(n))

        def update_transfer(self, *args: Any, **options: Any) -> None:
            """Ignore received bytes. Xet also reports them to `update` once they are written."""

        set_transfer_postfix_str = update_transfer

    return SilentBar
