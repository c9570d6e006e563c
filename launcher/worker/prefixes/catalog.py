"""Finds saved prefixes in a listing of the store, and ranks them by value.

A prefix's value is the time when it was last written or reused, and a reuse counts for more. A page
is worth as much as the most valuable prefix that it is part of.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from launcher.worker.prefixes.entries import PAGES, REUSED, STATE, EntryName

_REUSE_BONUS_SECONDS = 24 * 3600
_ABANDONED_SECONDS = 3600


class StoredFile(NamedTuple):
    path: str  # relative to the format's folder
    size: int
    modified: float


# The entries to read for a prefix, in order, each with the number of its pages that are needed.
Parts = dict[EntryName, int]


class Catalog:
    """The files of one folder. Every key is the short hash of a prefix."""

    def __init__(self, files: Iterable[StoredFile] = ()) -> None:
        self.pages: dict[bytes, EntryName] = {}  # the newest entry that has the prefix's last page
        self.states: dict[bytes, EntryName] = {}
        self.modified: dict[EntryName, float] = {}
        for file in sorted(files, key=lambda file: file.modified):
            if name := EntryName.parse(posixpath.basename(file.path)):
                self.add(name, file.modified)

    def add(self, name: EntryName, modified: float) -> None:
        self.modified[name] = modified
        self.pages.update(dict.fromkeys(name.pages, name))
        if name.kind == STATE:
            self.states[name.parent] = name

    def remove(self, name: EntryName) -> None:
        self.modified.pop(name, None)
        for page in name.pages:
            self.pages.pop(page, None)
        if name.kind == STATE:
            self.states.pop(name.parent, None)

    def values(self) -> dict[EntryName, float]:
        values, inherited = {}, defaultdict[bytes, float](float)
        for name in sorted(self.modified, key=_children_first):
            hashes = name.pages if name.kind == PAGES else (name.parent,)
            values[name] = max(self._own_value(name), *(inherited[digest] for digest in hashes))
            inherited[name.parent] = max(inherited[name.parent], values[name])
        return values

    def most_valuable(self, *, needs_state: bool) -> Iterator[Parts]:
        """Yield the whole prefixes that have been reused or that end an entry, the best first."""
        continued = {name.parent for name in self.modified if name.kind == PAGES}
        for name in sorted(self.modified, key=self._own_value, reverse=True):
            end = name.pages[-1] if name.pages else name.parent
            state = self.states.get(end)
            if (name.pages and end in continued) or (needs_state and state is None):
                continue
            if parts := self._parts_up_to(end):
                yield parts | ({state: 0} if state else {})

    def _parts_up_to(self, end: bytes) -> Parts:
        """Return the entries of a prefix, or nothing if one of them is missing."""
        parts: Parts = {}
        while (name := self.pages.get(end)) and name not in parts:
            parts[name], end = name.pages.index(end) + 1, name.parent
            if not name.position:
                return dict(reversed(parts.items()))
        return {}

    def _own_value(self, name: EntryName) -> float:
        return self.modified[name] + _REUSE_BONUS_SECONDS * (name.kind == REUSED)


def _children_first(name: EntryName) -> tuple[int, int]:
    return -name.position, (REUSED, STATE, PAGES).index(name.kind)


def choose_victims(files: list[StoredFile], max_bytes: int, now: float) -> list[str]:
    """Return the paths to delete so that the rest fits. A prefix loses its last pages first.

    The files may be of any model. Markers of prefixes that are gone, and files that a writer left
    half written, are deleted too.
    """
    by_folder = defaultdict(list)
    for file in files:
        by_folder[posixpath.dirname(file.path)].append(file)
    victims, ranked, excess = [], [], sum(file.size for file in files) - max_bytes
    for siblings in by_folder.values():
        values = (catalog := Catalog(siblings)).values()
        for file in siblings:
            name = EntryName.parse(posixpath.basename(file.path))
            if name and (name.kind != REUSED or name.parent in catalog.pages):
                ranked.append((values[name], -name.position, file))
            elif now - file.modified > _ABANDONED_SECONDS:
                victims.append(file.path)
                excess -= file.size
    for *_, file in sorted(ranked):
        if excess <= 0:
            break
        victims.append(file.path)
        excess -= file.size
    return victims
