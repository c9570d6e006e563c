"""The messages of the saved prefix cache: the front's tasks, and rank 0's transfers."""

from msgspec import Struct


class PrefixStoreConfig(Struct, frozen=True):
    location: str  # a folder or a bucket's URL
    max_bytes: int
    model_name: str


class OpenPrefixes(Struct, frozen=True, tag=True):
    """Begin to save and to restore prefixes, for the weights that have just been verified."""

    fingerprint: str


class PreloadPrefixes(Struct, frozen=True, tag=True):
    """Restore the most valuable prefixes, whenever no request is running."""


class SavePrefixes(Struct, frozen=True, tag=True):
    """Save every recently used prefix, and answer when the store has them all."""


class ClosePrefixes(Struct, frozen=True, tag=True):
    """Copy some unsaved pages to host memory, and stop using the model's weights and pools.

    The copies are written afterwards, so this does not wait for the store.
    """


class ErasePrefixes(Struct, frozen=True, tag=True):
    """Flush the prefix cache, and delete this model's saved entries."""


PrefixTask = OpenPrefixes | PreloadPrefixes | SavePrefixes | ClosePrefixes | ErasePrefixes
# These wait for the store, which may be down without any rank being at fault.
StoreTask = PreloadPrefixes | SavePrefixes | ErasePrefixes


class FirstPage(Struct, frozen=True):
    """What it takes to compute the first page of a prefix again."""

    root: bytes  # the hash of the salt and the adapter
    adapter: bytes  # the digest of the adapter's content; empty for none
    tokens: list[int]  # An image's tokens are run as text here, so that no pixels are needed.


class EntryContent(Struct, frozen=True):
    """Describes the pages of an entry. An entry that holds a recurrent state has none."""

    first_page: FirstPage
    parent: bytes  # the hash of the prefix before the pages, or of the one that the state sums up
    tokens: list[list[int]]  # for each page


class ReadEntry(Struct, frozen=True, tag=True):
    """Start to read an entry into host memory."""

    name: str


class InstallEntry(Struct, frozen=True, tag=True):
    """Verify an entry that has been read, and copy it into the pools. This has a collective."""

    name: str
    targets: dict[int, int]  # the page or the state slot for each of the entry's blocks to copy
    first_page: int  # the page that holds the prefix's first tokens, as computed here


class DropReads(Struct, frozen=True, tag=True):
    """Forget the entries that have been read and not installed."""


class WriteEntry(Struct, frozen=True, tag=True):
    name: str
    content: EntryContent
    sources: list[int]  # pages, or one state slot
    first_page: int


class WriteMarker(Struct, frozen=True, tag=True):
    name: str


class FinishWrites(Struct, frozen=True, tag=True):
    """Answer a `SavePrefixes` task once the writes so far have ended."""

    command_id: int


class EndTransfers(Struct, frozen=True, tag=True):
    """Drop every reference to the pools. This follows the last writes of `ClosePrefixes`."""


PrefixTransfer = (
    ReadEntry | InstallEntry | DropReads | WriteEntry | WriteMarker | FinishWrites | EndTransfers
)
