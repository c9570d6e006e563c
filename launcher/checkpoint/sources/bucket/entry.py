"""One entry of the object cache, and the check that `ObjectCache` runs before it is used."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from launcher.checkpoint.sources import integrity
from launcher.checkpoint.sources.bucket.store import Store, StoredObject
from launcher.checkpoint.threads import IO_THREADS, map_threads
from launcher.tasks.progress import Progress
from server.layers.parameters import Span

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str  # of the object
    listed: StoredObject
    spans: Sequence[Span]  # the bytes of the object that it holds
    size: int  # less than the object's only if it holds just a header

    @property
    def partial_path(self) -> Path:
        return self.path.with_suffix(".partial")

    @property
    def record_path(self) -> Path:
        return self.path.with_suffix(integrity.RECORD_SUFFIX)

    def publish(self) -> None:
        """Record the checksums of a finished download, and rename it into place."""
        record = integrity.record_of(self.partial_path, self.name, self.spans)
        integrity.save_record(self.record_path, record)
        self.partial_path.replace(self.path)

    def check(self, store: Store | None) -> bool:
        """Return whether the file is intact. `store` is None if it is unreachable."""
        if record := integrity.load_record(self.record_path):
            is_intact = integrity.matches(self.path, record)
        elif self._etag_is_its_md5():
            is_intact = True
        elif store:
            is_intact = self._matches_store(store)
        else:
            # A header's entry may end in a few rows of zeros, and its parser notices damage.
            is_header = self.size < self.listed.size
            is_intact = is_header or not integrity.looks_zeroed(self.path, self.name, self.spans)
        if not is_intact:
            logger.warning("%s, the cached %s, is damaged: fetching it again", self.path, self.name)
        return is_intact

    def _etag_is_its_md5(self) -> bool:
        """Check a small file with no request. A mismatch proves nothing: not all ETags are MD5s."""
        if self.size > integrity.MAX_UNSAMPLED_BYTES:
            return False
        digest = hashlib.md5(self.path.read_bytes(), usedforsecurity=False).hexdigest()
        return digest == self.listed.etag.strip('"')

    def _matches_store(self, store: Store) -> bool:
        """Make the missing record from the store's bytes, and compare the file with it."""
        spans = integrity.spans_to_check(self.path, self.name, self.spans)
        contents = map_threads(partial(self._read, store), spans, IO_THREADS, Progress())
        record = integrity.make_record(spans, contents)
        if is_intact := integrity.matches(self.path, record):
            integrity.save_record(self.record_path, record)
        return is_intact

    def _read(self, store: Store, span: Span) -> bytes:
        return bytes(store.read(self.name, self.listed, *span)) if span[1] > span[0] else b""
