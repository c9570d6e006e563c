"""The private parts of torch and Triton that the CUDA path uses are still where it looks."""

import re
from pathlib import Path

import pytest
import torch
from triton.runtime import cache

from server.platforms.cuda import internals

PRIVATE = re.compile(r"\b(?:torch|triton)(?:\.\w+)*\._(?!_)[\w.]+")


def test_no_other_module_makes_a_private_call():
    server = Path(internals.__file__).parents[2]
    users = [path for path in server.rglob("*.py") if PRIVATE.search(path.read_text())]
    assert users == [Path(internals.__file__)]


@pytest.mark.parametrize("name", re.findall(r"_C\.(\w+)", Path(internals.__file__).read_text()))
def test_torch_has_the_function(name):
    """A CPU build lacks CUDA's functions, but its type stubs list them."""
    stubs = Path(torch.__file__).with_name("_C") / "__init__.pyi"
    assert f"\ndef {name}(" in stubs.read_text()
    assert hasattr(torch._C, name) or not torch.version.cuda


def test_torchs_own_scaled_matmul_takes_these_arguments():
    a, b = (torch.ones(16, 32).to(torch.float8_e4m3fn) for _ in range(2))
    product = internals.scaled_mm(a, b.t(), torch.tensor(2.0), torch.tensor(3.0), torch.bfloat16)
    assert product.dtype == torch.bfloat16 and product.unique().tolist() == [32 * 6]


def test_triton_remembers_its_hash():
    assert cache.triton_key.cache_parameters()
