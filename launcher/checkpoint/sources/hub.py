"""A model on the hub, at one commit. Imported only when the cache is not enough."""

import errno
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from launcher.checkpoint.feed.spool import CacheSpool, Spool, bytes_written
from launcher.checkpoint.sources.cache_files import file_lock, shared_lock
from launcher.checkpoint.sources.hub_cache import HubCache, HubFile
from launcher.checkpoint.sources.hub_client import HubClient, root_cause, status_of
from launcher.checkpoint.sources.remote import RemoteRepository
from launcher.checkpoint.sources.retry import redacted
from launcher.checkpoint.threads import map_threads
from launcher.tasks.progress import CancelledWorkError, Progress
from server.errors import LaunchError
from server.layers.parameters import Span

logger = logging.getLogger(__name__)

DOWNLOAD_THREADS = 8


class HubRepository(RemoteRepository):
    """Its cache is the library's, which holds files whole. If that is read-only, it needs none."""

    commit: str

    def __init__(self, cache: HubCache, revision: str, *, must_cache: bool) -> None:
        self._cache, self._revision, self._blobs = cache, revision, cache.folder / "blobs"
        self._client = HubClient(cache.model)
        with self._explained():
            self.commit = self._client.commit(revision)
            self._files = cache.listing(self.commit) or self._client.files(self.commit)
        super().__init__(cache.model, must_cache=must_cache)
        self._snapshot = cache.snapshot(self.commit)
        self.has_cache = must_cache or cache.is_writable()
        if not self.has_cache:
            logger.warning("%s cannot be written, so the model is not kept", cache.root)

    @property
    def folder(self) -> Path:
        return self._snapshot if self.has_cache else super().folder

    @property
    def reads_ranges(self) -> bool:
        return self._client.reads_ranges

    def names(self) -> list[str]:
        return sorted({"".join(name.partition("/")[:2]) for name in self._files})

    def names_in(self, folder: str) -> list[str]:
        return [name for name in self._files if os.path.dirname(name) == folder]

    def matching(self, pattern: str) -> list[str]:
        return [name for name in self._files if re.fullmatch(pattern, name)]

    def has(self, name: str) -> bool:
        return name in self._files

    def size(self, name: str) -> int:
        return self._files[name].size

    def sha256(self, name: str) -> str | None:
        return self._files[name].lfs_sha256

    def cached_path(self, name: str) -> Path | None:
        """A weight file of the wrong size has to be fetched again."""
        file, path = self._files.get(name), self._snapshot / name
        if not os.path.isfile(path) or (
            file and file.lfs_sha256 and path.stat().st_size != file.size
        ):
            return None
        return path

    def read(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        with self._explained(name):
            yield from self._client.read(self.commit, name, self.size(name), start, stop)

    def spans(self, name: str) -> list[Span]:
        return [(0, self.size(name))] if self.has_cache else super().spans(name)

    def fetch(self, names: Sequence[str], progress: Progress) -> None:
        """By the library, which can use Xet."""
        if not self.has_cache:
            super().fetch(names, progress)
            return
        missing = [name for name in names if not self.is_here(name)]
        progress.total = progress.done + sum(self._files[name].size for name in missing)
        map_threads(lambda name: self._fetch(name, progress), missing, DOWNLOAD_THREADS, progress)

    def reserve(self, name: str, progress: Progress, stack: ExitStack) -> Spool | None:
        if not self.has_cache:
            return None
        file, link = self._files[name], self._snapshot / name
        blob = self._blobs / file.blob
        partial = self._blobs / f"{file.blob}.{os.urandom(4).hex()}.incomplete"

        def moved(nbytes: int) -> None:
            progress.advance()
            if nbytes:
                progress.note_movement()

        def link_blob() -> None:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))

        def publish() -> None:
            partial.replace(blob)
            link_blob()

        with ExitStack() as own:
            own.enter_context(self._turn(name, moved))
            if blob.exists() and not self.is_here(name):  # from another commit
                link_blob()
            if self.is_here(name):
                return None
            self._blobs.mkdir(parents=True, exist_ok=True)
            unwritten = (
                p.stat().st_size - bytes_written(p) for p in self._blobs.glob("*.incomplete")
            )
            if file.size + sum(unwritten) > shutil.disk_usage(self._blobs).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            own.callback(partial.unlink, missing_ok=True)
            spool = CacheSpool(file.size, partial, publish)
            stack.enter_context(own.pop_all())
            return spool

    def why_unsaved(self, error: OSError, name: str | None = None) -> str:
        subject = f"{name} of {self._cache.model}" if name else self._cache.model
        return (
            f"{subject} cannot be saved in {self._cache.root}: {error.strerror}. "
            "Give --download-dir a writable folder with room for it."
        )

    def discard(self, path: Path) -> bool:
        if path.is_relative_to(self._snapshot):
            with suppress(OSError):
                path.resolve().unlink()  # the blob, or the library would link it again
                path.unlink(missing_ok=True)
        return not path.exists()

    def make_current(self, *, replace: bool, required: bool) -> None:
        if not self.has_cache:
            return
        try:
            self._cache.save_listing(self.commit, self._files)
            if replace or self._cache.commit(self._revision) is None:
                self._cache.save_commit(self._revision, self.commit)
        except OSError as error:
            if required:
                raise LaunchError(self._explain(error, None)) from error
            logger.warning("The next start will ask the hub again: %s", error)

    def _fetch(self, name: str, progress: Progress) -> None:
        file = self._files[name]
        counted = 0

        def count(nbytes: int) -> None:
            nonlocal counted
            if nbytes:
                progress.note_movement()  # even past the file's size, as after a retry
            nbytes = min(nbytes, file.size - counted)
            counted += nbytes
            progress.advance(nbytes)

        def download() -> None:
            hf_hub_download(
                self._cache.model,
                name,
                revision=self.commit,
                cache_dir=self._cache.root,
                endpoint=self._client.endpoint,
                tqdm_class=counting_bar(count),
            )

        with self._explained(name), self._turn(name, count):
            if not self.is_here(name):
                self._client.retry(download)
        count(file.size)

    @contextmanager
    def _turn(self, name: str, count: Callable[[int], None]) -> Iterator[None]:
        """Waits for any other download of the file, and gives `count` its bytes meanwhile."""
        file, seen = self._files[name], 0

        def follow_other_download() -> None:
            nonlocal seen
            before, seen = seen, sum(map(bytes_written, self._partial_files(file)))
            count(max(0, seen - before))

        lock = self._cache.locks / f"{file.blob}.launch-server.lock"
        with file_lock(lock, follow_other_download):
            if not self.is_here(name):
                self._clear_leftovers(name, follow_other_download)
            yield

    def _clear_leftovers(self, name: str, poll: Callable[[], None]) -> None:
        """A killed download leaves a partial file, and a lock that other users cannot write.

        A running one looks the same, so they are deleted only under the library's own lock.
        """
        file = self._files[name]
        blob, lock = self._blobs / file.blob, self._cache.locks / f"{file.blob}.lock"
        with shared_lock(lock, poll) as held:
            if not self.is_here(name):
                (self._snapshot / name).unlink(missing_ok=True)
            if file.lfs_sha256 and blob.exists() and blob.stat().st_size != file.size:
                blob.unlink()
            if held:
                for partial in self._partial_files(file):
                    partial.unlink(missing_ok=True)
                if not os.access(lock, os.W_OK):
                    lock.unlink(missing_ok=True)

    def _partial_files(self, file: HubFile) -> Iterator[Path]:
        return self._blobs.glob(f"{file.blob}.*.incomplete")

    @contextmanager
    def _explained(self, name: str | None = None) -> Iterator[None]:
        try:
            yield
        except (CancelledWorkError, LaunchError):
            raise
        except Exception as error:  # the library's HTTP client, and so its errors, vary by version
            # With no cause, so that no traceback shows a signed URL.
            raise LaunchError(redacted(self._explain(error, name))) from None

    def _explain(self, error: BaseException, name: str | None) -> str:
        model, hub = self._cache.model, self._client.endpoint
        subject = f"{name} of {model}" if name else model
        status = status_of(error := root_cause(error))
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
        unwritable = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
        if isinstance(error, OSError) and (error.filename or error.errno in unwritable):
            return self.why_unsaved(error, name)
        if isinstance(error, UnicodeEncodeError) or type(error).__name__ == "LocalProtocolError":
            # The client's own words would quote the token.
            return f"No request for {subject} can be made. Check HF_TOKEN for stray characters."
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return (
            f"{subject} cannot be fetched from {hub}: {cause}. "
            "Check the network and HF_ENDPOINT, or give a local folder."
        )


def counting_bar(count: Callable[[int], None]) -> type[tqdm]:
    """The library reports bytes only to a progress bar. This one shows nothing."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: float = 1) -> None:
            count(int(n))

        def update_transfer(self, *args: Any, **options: Any) -> None:
            """Without this hook, Xet would count bytes twice: as received, and as written."""

        set_transfer_postfix_str = update_transfer

    return Bar
