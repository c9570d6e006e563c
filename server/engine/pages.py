"""Allocates KV pages for the scheduler, and keeps the prefix cache."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b
from itertools import islice

from server.engine.batch import RESERVED_PAGES

_SIBLINGS_SEARCHED = 8  # the newest; thousands of pages may follow one system prompt


def page_hash(parent: bytes, tokens: list[int]) -> bytes:
    """Hash every token up to a page's end. A collision would leak one user's prompt to another."""
    return blake2b(parent + array("q", tokens).tobytes(), digest_size=16).digest()


def image_keys(digest: bytes, count: int) -> list[int]:
    """Return what stands for an image's tokens in the cache: its digest, as negative numbers."""
    halves = [-1 - int.from_bytes(half) // 2 for half in (digest[:8], digest[8:])]
    return (halves * count)[:count]


def root_hash(salt: str, adapter: int = 0) -> bytes:
    """Hash the empty prefix. `person` keeps a crafted salt from colliding with a page's hash."""
    return blake2b(adapter.to_bytes(16) + salt.encode(), digest_size=16, person=b"salt").digest()


def _common_length(a: list[int], b: list[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


class PagePool:
    """Each page is exactly one of: free, referenced by sequences, or cached and evictable.

    A referenced page may be cached too. Nothing writes to the cached tokens of a page.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that used pages are reused first and a light load touches little memory.
        self._free = list(reversed(range(RESERVED_PAGES, RESERVED_PAGES + size)))
        self._ref_counts: dict[int, int] = {}
        self._cached: dict[int, tuple[bytes, bytes]] = {}  # by page: its parent's hash and its own
        self._by_hash: dict[bytes, int] = {}
        self._children: dict[bytes, dict[int, list[int]]] = {}  # by parent, then by page
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def lookup(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def leading_pages(self, digests: Iterable[bytes]) -> list[int]:
        """Look up consecutive pages, as far as they are cached."""
        pages = []
        for digest in digests:
            if (page := self._by_hash.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def tokens_of(self, page: int) -> list[int]:
        return self._children[self._cached[page][0]][page]

    def best_partial_match(self, parent: bytes, tokens: list[int]) -> tuple[int, int]:
        """Find the child of `parent` that shares most leading tokens. Return (count, page)."""
        children = self._children.get(parent, {})
        pages = list(islice(reversed(children), _SIBLINGS_SEARCHED))
        if (exact := self._by_hash.get(page_hash(parent, tokens))) is not None:
            pages = [exact]
        matches = ((_common_length(children[page], tokens), page) for page in pages)
        return max(matches, default=(0, 0))

    def acquire(self, shared: list[int], num_new: int) -> list[int] | None:
        """Reference the `shared` pages and allocate new ones, or return None if they do not fit."""
        if num_new + sum(page in self._evictable for page in shared) > self.available:
            return None
        for page in shared:
            self._evictable.pop(page, None)
        pages = shared + [self._free.pop() if self._free else self._evict() for _ in range(num_new)]
        for page in pages:
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first: a page is useless once the one before it has been evicted.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self._cached:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def add_to_cache(self, page: int, parent: bytes, tokens: list[int]) -> None:
        """Offer a page to later prompts. Nothing more may be written to it."""
        digest = page_hash(parent, tokens)
        if digest not in self._by_hash and page not in self._cached:
            self._by_hash[digest], self._cached[page] = page, (parent, digest)
            self._children.setdefault(parent, {})[page] = tokens

    def flush(self) -> None:
        self._free.extend(self._evictable)
        for index in (self._evictable, self._cached, self._by_hash, self._children):
            index.clear()

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        parent, digest = self._cached.pop(page)
        del self._by_hash[digest], self._children[parent][page]
        if not self._children[parent]:
            del self._children[parent]
        return page
