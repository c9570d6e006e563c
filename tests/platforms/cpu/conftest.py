"""Fixtures of the C kernels' tests."""

import pytest

from server.platforms.cpu import library
from server.platforms.cpu.stream import Stream
from tests.support.cpu_kernels import KERNELS_FOLDER


@pytest.fixture(scope="module", params=library.usable_instruction_sets(KERNELS_FOLDER))
def streams(request):
    """Return streams, keyed by their number of threads."""
    code = library.Library(request.param, KERNELS_FOLDER)
    return {threads: Stream(code, threads) for threads in (1, 3)}
