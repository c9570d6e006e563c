import pytest
import torch

from server.platforms.cuda.kernels.sampling import select_tokens
from tests.support.cuda_compile import compile_for, variants_of

EXHAUSTIVE = pytest.mark.exhaustive


def launch(vocab_size):
    """Launch every kind of step. The settings are a slice of an upload, at any alignment."""
    for rows in (1, 3, 16, 300):
        logits = torch.empty(rows, vocab_size, device="meta")
        settings = logits.new_empty(6 * rows, dtype=torch.float64)[rows:]
        for inputs in (None, None), (settings, None), (settings, logits.int().flatten()):
            select_tokens(logits, *inputs)


def test_each_kernel_has_one_variant_for_all_of_qwens_vocabularies():
    sizes = 151936, 152064, 248320
    assert len({variant for size in sizes for variant in variants_of(launch, size)}) == 2


@pytest.mark.parametrize("arch", [*(pytest.param(arch, marks=EXHAUSTIVE) for arch in (80, 89)), 90])
@pytest.mark.parametrize("vocab_size", [151936, pytest.param(32003, marks=EXHAUSTIVE)])
def test_the_sampler_compiles_with_no_spills(arch, vocab_size):
    summarize, _ = compile_for(arch, variants_of(launch, vocab_size))
    assert ("ld.global.v4" in summarize.asm["ptx"]) == (vocab_size % 16 == 0)
