"""Computes the first page of a saved prefix on rank 0, as an ordinary sequence that no client sees.

Every entry is written with a part of that page, and is verified against it when it is restored.
"""

import sys
from collections.abc import Mapping

from launcher.ipc.prefix_messages import FirstPage
from server.core.protocol import Sampling, Submit
from server.engine.pages import page_hash
from server.engine.scheduler import Scheduler

SEQUENCE_ID = -1  # The front's ids are not negative, and it ignores outputs for others.


class FirstPages:
    """Computes at most one page at a time."""

    def __init__(self, scheduler: Scheduler, adapter_digests: Mapping[int, bytes]) -> None:
        self._scheduler, self._adapter_digests = scheduler, adapter_digests
        self._last_started: FirstPage | None = None

    @property
    def is_computing(self) -> bool:
        return self._scheduler.has(SEQUENCE_ID)

    def find(self, first_page: FirstPage) -> int | None:
        page = self._scheduler.pool.lookup(page_hash(first_page.root, first_page.tokens))
        if page is not None and first_page == self._last_started:
            self._last_started = None
        return page

    def compute(self, first_page: FirstPage) -> bool:
        """Queue the page. Return False if the last try failed, or its adapter is not loaded."""
        if self.is_computing:
            return True
        adapters = {b"": 0} | {digest: id for id, digest in self._adapter_digests.items()}
        if first_page == self._last_started or first_page.adapter not in adapters:
            self._last_started = None
            return False
        request = Submit(
            id=SEQUENCE_ID,
            prompt=first_page.tokens,
            sampling=Sampling(max_new_tokens=0, seed=0),
            adapter=adapters[first_page.adapter],
        )
        sequence = self._scheduler.new_sequence(request, first_page.root)
        sequence.order = -sys.maxsize - 1, SEQUENCE_ID  # A request may be waiting for this page.
        self._scheduler.enqueue(sequence)
        self._last_started = first_page
        return True

    def cancel(self) -> None:
        self._scheduler.remove(SEQUENCE_ID)
        self._last_started = None
