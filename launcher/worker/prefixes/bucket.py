"""A store of saved prefixes in a bucket. It is imported only for a bucket's URL."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from launcher.checkpoint.sources.bucket.errors import explain_errors
from launcher.checkpoint.sources.bucket.store import connect
from launcher.worker.prefixes.catalog import StoredFile
from launcher.worker.prefixes.folder import PrefixStore


class BucketStore(PrefixStore):
    def __init__(self, location: str) -> None:
        self._url = location
        self._client, self._prefix = connect(location)

    def files(self) -> Iterator[StoredFile]:
        with explain_errors(self._url, "list"):
            for item in self._client.list(self._prefix).collect():
                path = item["path"].removeprefix(self._prefix)
                yield StoredFile(path, item["size"], item["last_modified"].timestamp())

    def read_into(self, path: str, memory: memoryview) -> int:
        with explain_errors(self._url, "read"), suppress(FileNotFoundError):
            content = memoryview(
                self._client.get_range(self._prefix + path, start=0, end=len(memory))
            )
            memory[: len(content)] = content
            return len(content)
        raise FileNotFoundError(path)

    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        # An interrupted multipart upload would leave parts that no listing shows.
        with explain_errors(self._url, "write"):
            self._client.put(self._prefix + path, b"".join(parts), use_multipart=False)

    def delete(self, paths: list[str]) -> None:
        with explain_errors(self._url, "write"):
            try:
                self._client.delete([self._prefix + path for path in paths])
            except FileNotFoundError:  # Another replica has deleted one, and the rest may remain.
                for path in paths:
                    with suppress(FileNotFoundError):
                        self._client.delete(self._prefix + path)
