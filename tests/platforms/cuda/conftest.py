import pytest
import torch

from tests.support.cuda_targets import NEEDS_GPU, Gpu, Interpreter, interpreter_process


@pytest.fixture(scope="package")
def interpreter():
    with interpreter_process() as process:
        yield process


# The interpreter's bfloat16 dot is wrong, so that type is tested only on a device.
@pytest.fixture(
    params=[
        "interpreter-float16",
        "interpreter-float32",
        pytest.param("cuda-bfloat16", marks=NEEDS_GPU),
        pytest.param("cuda-float32", marks=NEEDS_GPU),
    ]
)
def target(request):
    place, dtype = request.param.split("-")
    if place == "cuda":
        return Gpu(getattr(torch, dtype))
    return Interpreter(getattr(torch, dtype), request.getfixturevalue("interpreter"))
