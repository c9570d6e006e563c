"""How long requests are held for their prefixes. The tests control the clock and the store."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from launcher.ipc.prefix_messages import EntryContent, FirstPage, PrefixStoreConfig, ReadEntry
from launcher.worker.prefixes import restorer
from launcher.worker.prefixes.entries import PAGES, EntryName, short_hash
from launcher.worker.prefixes.first_pages import FirstPages
from launcher.worker.prefixes.index import StoreIndex
from launcher.worker.prefixes.storage import EntryInMemory, EntryStorage
from server.core.protocol import Sampling, Submit
from server.engine.pages import root_hash
from server.engine.scheduler import Scheduler

DIGESTS = {1: b"one", 2: b"two"}


class Rank:
    """Stands in for the clock and for the transfers. A read ends when the test ends it."""

    def __init__(self, folder):
        self.now, self.reads = 0.0, {}
        self.scheduler = Scheduler(
            64,
            max_running_requests=4,
            chunked_prefill_size=512,
            adapter_slots=1,
            prefix_cache=True,
            seed=0,
        )
        storage = EntryStorage(PrefixStoreConfig(str(folder), 1 << 20, "a"), 1)
        self.index = StoreIndex(storage, "folder")
        self.index.listing_began = float("inf")  # It never lists the folder.
        first_pages = FirstPages(self.scheduler, DIGESTS)
        self.restorer = restorer.Restorer(
            self.scheduler, storage, self.index, self, first_pages, page_seconds=0.25
        )

    def broadcast(self, message):
        if isinstance(message, ReadEntry):
            self.reads[message.name] = Future()

    def hold(self, id, adapter=0):
        """Submit a request with four saved pages, which would take a second to compute."""
        request = Submit(id=id, prompt=[id] * 65, sampling=Sampling(), adapter=adapter)
        sequence = self.scheduler.new_sequence(request, root := root_hash("", adapter))
        parent, *pages = (short_hash(sequence.prefix_hash(count)) for count in range(5))
        self.index.add(EntryName(PAGES, 0, parent, tuple(pages)))
        self.restorer.submit(sequence)
        first_page = FirstPage(root, DIGESTS.get(adapter, b""), [id] * 16)
        return EntryInMemory(EntryContent(first_page, root, [[id] * 16] * 4), [])

    def held_after(self, seconds):
        self.now += seconds
        self.restorer.poll(is_idle=False)
        return list(self.restorer.held)


@pytest.fixture
def rank(tmp_path, monkeypatch):
    rank = Rank(tmp_path)
    monkeypatch.setattr(restorer, "time", SimpleNamespace(monotonic=lambda: rank.now))
    return rank


def test_other_requests_long_steps_do_not_end_a_fetch(rank):
    entry = rank.hold(1)
    assert rank.held_after(10) == [1]  # The read begins only now.
    rank.reads[next(iter(rank.reads))].set_result(entry)
    assert rank.held_after(10) == [1]


def test_a_stalled_store_holds_no_request_for_longer_than_computing_takes(rank):
    rank.hold(1)
    rank.hold(2)
    assert [rank.held_after(seconds) for seconds in (0, 0.9, 0.2)] == [[1, 2], [1, 2], []]
    assert rank.scheduler.has(1) and rank.scheduler.has(2)


def test_a_request_does_not_wait_for_the_slot_of_another_requests_adapter(rank):
    rank.scheduler.submit(Submit(id=0, prompt=[0], sampling=Sampling(), adapter=1))
    rank.scheduler.schedule()
    entry = rank.hold(1, adapter=2)
    rank.hold(2)
    assert rank.held_after(0) == [1, 2]
    rank.reads[next(iter(rank.reads))].set_result(entry)
    assert rank.held_after(0) == [1]
    assert rank.scheduler.has(2)


def test_a_write_to_a_folder_that_has_gone_is_an_error_and_a_missing_entry_is_not(
    tmp_path, monkeypatch
):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    storage = EntryStorage(PrefixStoreConfig("store", 1 << 20, "a"), 1)
    assert storage.read("a/b/entry", [1], memoryview(bytearray(8))).exception()
    assert storage.errors == 0
    storage.write("a/b/marker", None)
    storage.catalog("a/b").result()  # This follows the write.
    assert "No such file or directory" in storage.last_error
