import pytest
import torch

from tests.support.cuda_targets import NEEDS_GPU, Gpu, Interpreter, interpreter_process


@pytest.fixture(scope="package")
def interpreter():
    with interpreter_process() as process:
        yield process


@pytest.fixture(
    params=[
        "interpreter-bfloat16",
        "interpreter-float32",
        pytest.param("interpreter-float16", marks=pytest.mark.exhaustive),
        pytest.param("cuda-bfloat16", marks=NEEDS_GPU),
        pytest.param("cuda-float32", marks=NEEDS_GPU),
    ]
)
def target(request):
    place, dtype = request.param.split("-")
    if place == "cuda":
        return Gpu(getattr(torch, dtype))
    return Interpreter(getattr(torch, dtype), request.getfixturevalue("interpreter"))
