import gc
import os
from collections import Counter
from pathlib import Path

import pytest

# Tests run in parallel on few cores, where OpenMP's spinning threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.support")
# These modules define the fixtures that several folders use.
pytest_plugins = [f"tests.support.{name}" for name in ("container", "fake_hub", "resolving", "s3")]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning the many objects that the tests' imports create."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the files with the most slow tests first, so that the workers finish together."""
    slow_tests = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow_tests[item.path])


@pytest.fixture(scope="session")
def tiny():
    """Return the transformers model that `tiny_folder` holds. Tests must not change it."""
    from tests.support.models import tiny_model

    return tiny_model()


@pytest.fixture(scope="session")
def tiny_folder(tiny, tmp_path_factory):
    """Save a two-layer float32 Llama with a byte tokenizer. Copy the folder to change it."""
    from tests.support.models import save_model

    return save_model(tiny, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smollm2_folder():
    from huggingface_hub import snapshot_download

    from tests.support.models import SMOLLM2

    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))


@pytest.fixture
def inference_mode():
    """Run the test in inference mode, which is the only mode that can write a rank's tensors."""
    import torch

    with torch.inference_mode():
        yield


@pytest.fixture
def simulator(inference_mode):
    """Run the test with a simulated GPU."""
    from tests.simulator import Simulator

    with Simulator() as gpu:
        yield gpu
