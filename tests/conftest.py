import os
from pathlib import Path

import pytest

# Tests run side by side on few cores, where teams of spinning threads starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.support")
# These modules define the fixtures that several folders use.
pytest_plugins = [f"tests.support.{name}" for name in ("container", "fake_hub", "resolving", "s3")]


@pytest.fixture(scope="session")
def tiny():
    """transformers' model behind `tiny_folder`. Do not change it."""
    from tests.support.models import tiny_model

    return tiny_model()


@pytest.fixture(scope="session")
def tiny_folder(tiny, tmp_path_factory):
    """A two-layer float32 Llama with a byte tokenizer. Copy it to change it."""
    from tests.support.models import save_model

    return save_model(tiny, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smollm2_folder():
    from huggingface_hub import snapshot_download

    from tests.support.models import SMOLLM2

    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))


@pytest.fixture
def inference_mode():
    """As in a rank, whose tensors can be changed only there."""
    import torch

    with torch.inference_mode():
        yield


@pytest.fixture
def simulator(inference_mode):
    """A simulated GPU for the length of the test."""
    from tests.simulator import Simulator

    with Simulator() as gpu:
        yield gpu
