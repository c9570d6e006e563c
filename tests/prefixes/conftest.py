from functools import partial

import pytest

from launcher import Engine
from tests.support.prefixes import FAULTS, ask


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Make requests wait for the store, since a tiny model would be quicker without it."""
    (folder := tmp_path / "faults").mkdir()
    (folder / "patient").touch()
    monkeypatch.setenv("FAULT_DIR", str(folder))
    monkeypatch.syspath_prepend(FAULTS)  # An engine's ranks inherit this path.
    return folder


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(faults, store, tiny_folder):
    """Return a function that starts an engine on the store."""
    return partial(Engine, model_path=tiny_folder, served_model_name="a", prefix_cache_dir=store)


@pytest.fixture(scope="session")
def plain(tiny_folder):
    """Return the answers to the first questions, from an engine that caches nothing."""
    with Engine(tiny_folder, disable_radix_cache=True) as engine:
        return [ask(engine, question)[1] for question in range(4)]
