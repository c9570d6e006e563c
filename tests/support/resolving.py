"""The `resolve` fixture, which resolves a checkpoint as a start does."""

import pytest
from msgspec.structs import replace

from launcher.checkpoint import resolve as resolving
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options


@pytest.fixture
def resolve(tmp_path):
    def resolve(model, refresh=False, is_update=False, **settings):
        defaults = {"cache_dir": tmp_path / "cache", "download_only": refresh}
        options = checkpoint_options(Settings(model_path=model, **defaults | settings))
        return resolving.resolve(replace(options, refresh=is_update))

    return resolve
