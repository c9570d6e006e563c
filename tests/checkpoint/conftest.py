import pytest

from tests.support.models import copy_checkpoint


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy of the tiny model, to change."""
    return copy_checkpoint(tiny_folder, tmp_path / "model")
