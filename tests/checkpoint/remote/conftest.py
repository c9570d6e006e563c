import pytest

from launcher.checkpoint.streaming import downloader


@pytest.fixture
def small_chunks(monkeypatch):
    """The tiny model is then eight or so."""
    monkeypatch.setattr(downloader, "RANGE_BYTES", 48 << 10)


@pytest.fixture(autouse=True)
def never_the_real_cloud(no_cloud):
    """Apply `no_cloud` to every test in this folder."""
