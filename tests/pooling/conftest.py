from types import SimpleNamespace

import pytest

from tests.support.models import copy_checkpoint
from tests.support.pooling import save_classifier, save_embedder


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return SimpleNamespace(folder=folder, model=save_embedder(folder))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return SimpleNamespace(folder=folder, model=save_classifier(folder))


@pytest.fixture
def folder(embedder, tmp_path):
    """A copy of the embedding model, to change."""
    return copy_checkpoint(embedder.folder, tmp_path / "model")
