"""The names and the files of saved prefixes, and which of them are kept."""

import random

import pytest

from launcher.ipc.prefix_messages import EntryContent, FirstPage
from launcher.worker.prefixes.catalog import Catalog, StoredFile, choose_victims
from launcher.worker.prefixes.entries import (
    MAX_ENTRY_PAGES,
    PAGES,
    REUSED,
    STATE,
    DamagedEntryError,
    EntryName,
    decode,
    encode_trailer,
)

CONTENT = EntryContent(FirstPage(b"root", b"", [1, 2]), b"parent", [[3, 4]])


def hashes(text):
    """Give each prefix of the text a short hash, as if each letter were a page."""
    return [text[:length].encode().ljust(6, b".") for length in range(len(text) + 1)]


def pages(text, first, modified, folder="m/k"):
    parent, *rest = hashes(text)[first:]
    return StoredFile(f"{folder}/{EntryName(PAGES, first, parent, tuple(rest))}", 100, modified)


def about(kind, text, modified):
    size = 0 if kind == REUSED else 100
    return StoredFile(f"m/k/{EntryName(kind, len(text), hashes(text)[-1])}", size, modified)


def name_of(file):
    return EntryName.parse(file.path.rpartition("/")[2])


def test_the_longest_name_fits_a_file_system():
    name = EntryName(PAGES, 10**9 - 1, bytes(6), (b"abcdef",) * MAX_ENTRY_PAGES)
    assert len(str(name)) <= 255 and EntryName.parse(str(name)) == name


@pytest.mark.parametrize("text", ["", "partial-x", "pages-0-" + "0" * 12, "state-0-" + "0" * 24])
def test_other_names_are_not_entries(text):
    assert EntryName.parse(text) is None


def test_no_changed_or_missing_byte_goes_unnoticed():
    blocks = [memoryview(random.Random(size).randbytes(size)) for size in (8, 24)]
    file = b"".join([*blocks, encode_trailer("path", CONTENT, blocks)])
    assert decode("path", memoryview(file), [8, 24]) == (CONTENT, blocks)
    cut = [file[:length] for length in range(len(file))]
    flipped = [file[:at] + bytes([file[at] ^ 1]) + file[at + 1 :] for at in range(len(file))]
    for damaged in [*cut, *flipped, file + b"\0", bytes(len(file))]:
        with pytest.raises(DamagedEntryError):
            decode("path", memoryview(damaged), [8, 24])
    with pytest.raises(DamagedEntryError, match="another model"):
        decode("other", memoryview(file), [8, 24])


def test_a_prefix_is_evicted_from_its_end_and_a_reused_one_last():
    system, old, new = pages("ab", 0, 1), pages("abc", 2, 2), pages("abd", 2, 5)
    other = [pages("xy", 0, 3), pages("xyz", 2, 3)]
    old_weights = pages("ab", 0, 4, folder="m/old")
    files = [system, old, new, *other, old_weights, about(REUSED, "abc", 2)]
    order = [other[1], other[0], old_weights, new, old]
    for count in range(len(order) + 1):
        victims = choose_victims(files, 600 - 100 * count, now=6)
        assert {*victims} - {files[-1].path} == {file.path for file in order[:count]}


def test_abandoned_files_are_deleted_but_not_those_being_written():
    files = [StoredFile("m/k/partial-1", 9, 0), StoredFile("m/k/partial-2", 9, 9000)]
    files.append(about(REUSED, "gone", 0))
    assert choose_victims(files, 1000, now=9001) == [files[0].path, files[2].path]


def test_the_most_valuable_prefixes_are_whole_and_reused_ones_come_first():
    files = [pages("abc", 0, 1), pages("abd", 2, 5), pages("xyz", 2, 9), about(REUSED, "ab", 2)]
    first, second = map(name_of, files[:2])
    best = list(Catalog(files).most_valuable(needs_state=False))
    assert best == [{first: 2}, {first: 2, second: 1}, {first: 3}]
    state = about(STATE, "abd", 5)
    best = Catalog([*files, state]).most_valuable(needs_state=True)
    assert list(next(best).items()) == [(first, 2), (second, 1), (name_of(state), 0)]
