"""Who holds which KV page, and which full pages can serve a later prompt."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from server.engine.batch import RESERVED_PAGES


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a page by every token up to its end. A collision would cross users' prompts."""
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack: pages that were used before go first, so memory is touched only as load needs.
        self._free = list(reversed(range(RESERVED_PAGES, RESERVED_PAGES + size)))
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached, held by none; LRU first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def lookup(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def acquire(self, shared: list[int], fresh: int) -> list[int] | None:
        """Hold those cached pages and that many new ones, or nothing if the pool is short."""
        if fresh + sum(page in self._evictable for page in shared) > self.available:
            return None
        for page in shared:
            self._evictable.pop(page, None)
        pages = shared + [self._free.pop() if self._free else self._evict() for _ in range(fresh)]
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first: a page is no use once the one before it has been evicted.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to later prompts."""
        if key not in self._by_key and page not in self._keys:
            self._by_key[key], self._keys[page] = page, key

    def flush(self) -> None:
        self._free.extend(self._evictable)
        self._evictable.clear()
        self._by_key.clear()
        self._keys.clear()

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return page
