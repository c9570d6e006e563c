"""The format of the saved prefix cache: the names of its files, and what is in them.

A name says which pages a file holds, so one listing is a whole index, and writers share no file.
"""

import re
from itertools import accumulate, pairwise
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_digest as checksum_of

from launcher.ipc.prefix_messages import EntryContent

FORMAT = "prefixes-v1"
MAX_ENTRY_PAGES = 16  # The hashes of more would not fit in a file's name.
MAX_TRAILER_BYTES = 1 << 16
PAGES, STATE, REUSED = "pages", "state", "reused"

_SHORT_HASH_BYTES = 6  # A collision costs only a miss: pages are restored under their full hashes.
_CHECKSUM_BYTES = 8
_NAME = re.compile(
    rf"({PAGES}|{STATE}|{REUSED})-(\d{{1,9}})-((?:[0-9a-f]{{{2 * _SHORT_HASH_BYTES}}})+)"
)


class DamagedEntryError(Exception):
    pass


def short_hash(digest: bytes) -> bytes:
    return digest[:_SHORT_HASH_BYTES]


class EntryName(NamedTuple):
    """Names some consecutive pages, a recurrent state, or an empty marker of a reused prefix."""

    kind: str
    position: int  # the number of pages in the parent
    parent: bytes  # the short hash of the prefix that the pages follow, or that the file is about
    pages: tuple[bytes, ...] = ()  # the short hash of the prefix that each page ends

    def __str__(self) -> str:
        return f"{self.kind}-{self.position}-{b''.join((self.parent, *self.pages)).hex()}"

    @classmethod
    def parse(cls, text: str) -> "EntryName | None":
        if not (match := _NAME.fullmatch(text)):
            return None
        joined, size = bytes.fromhex(match[3]), _SHORT_HASH_BYTES
        parent, *pages = (joined[start : start + size] for start in range(0, len(joined), size))
        if bool(pages) != (match[1] == PAGES):
            return None
        return cls(match[1], int(match[2]), parent, tuple(pages))


class _Trailer(msgspec.Struct, frozen=True):
    format: str
    path: str  # so that a file that was moved or renamed is a miss
    content: EntryContent
    checksums: list[bytes]  # of each block


def split_blocks(memory: memoryview, sizes: list[int]) -> list[memoryview]:
    return [memory[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def encode_trailer(path: str, content: EntryContent, blocks: list[memoryview]) -> bytes:
    """Return what follows the blocks in a file: a description of them, and its own checksum."""
    checksums = list(map(checksum_of, blocks))
    trailer = msgspec.msgpack.encode(_Trailer(FORMAT, path, content, checksums))
    return trailer + checksum_of(trailer)


def decode(path: str, file: memoryview, sizes: list[int]) -> tuple[EntryContent, list[memoryview]]:
    """Check a file whose blocks must have these sizes, and return its content and its blocks."""
    encoded, checksum = file[sum(sizes) : -_CHECKSUM_BYTES], file[-_CHECKSUM_BYTES:]
    if checksum_of(encoded) != checksum:
        raise DamagedEntryError("it is damaged or cut short")
    try:
        trailer = msgspec.msgpack.decode(encoded, type=_Trailer)
    except msgspec.DecodeError:
        raise DamagedEntryError("it is cut short, or has another format") from None
    if (trailer.format, trailer.path) != (FORMAT, path):
        raise DamagedEntryError("it was written for another model, prefix or version")
    blocks = split_blocks(file, sizes)
    if list(map(checksum_of, blocks)) != trailer.checksums:
        raise DamagedEntryError("a checksum is wrong")
    return trailer.content, blocks
