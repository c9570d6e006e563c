"""Each C kernel against plain torch, at each instruction set, on odd sizes and addresses."""

from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from server.core.config import ExpertsConfig
from server.core.kernels import Norm, Rope
from server.engine.batch import Row
from server.platforms.cpu import library
from server.platforms.torch_ops.attention import rope_cos_sin
from tests.support import adapters
from tests.support.adapters import adapted, random_slots
from tests.support.cpu_kernels import KERNELS_FOLDER, native_kernels, unaligned
from tests.support.engine import forward_batch
from tests.support.experts import mixture

EPS = 0.1  # large enough to show in the results
ROUNDING = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture(params=list(ROUNDING), ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def kernels(streams, dtype):
    return native_kernels(streams[3], dtype)


def randn(*shape, dtype=torch.float32):
    return unaligned(torch.randn(shape), dtype)


def assert_close(actual, expected, dtype=None):
    tolerance = ROUNDING[dtype or actual.dtype]
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def matmul_input(kernels, rows, width):
    """Return random rows in the dtype that these kernels pass to their matmul."""
    return randn(rows, width, dtype=kernels.silu_mul(randn(1, 2)).dtype)


def rms_norm(x, norm):
    return x if norm is None else F.rms_norm(x, norm.weight.shape, norm.weight.double(), norm.eps)


def test_the_kernels_are_built():
    assert library.usable_instruction_sets(KERNELS_FOLDER)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7, 8, 9, 15, 16, 31, 32])
@pytest.mark.parametrize(("width", "heights"), [(1, [1]), (31, [5, 2, 19]), (577, [131, 64])])
def test_matmul(kernels, dtype, rows, width, heights):
    blocks = [unaligned(torch.randn(height, width) / width**0.5, dtype) for height in heights]
    for x in (matmul_input(kernels, rows, width), randn(rows, width)):
        for bias in (None, randn(sum(heights), dtype=dtype)):
            expected = F.linear(x.double(), torch.cat(blocks).double())
            assert_close(kernels.matmul(x, blocks, bias), expected + (0 if bias is None else bias))


@pytest.mark.parametrize("width", [1, 64, 100, 4133])
def test_a_matmuls_row_has_the_same_bits_in_any_batch_on_any_threads(streams, dtype, width):
    """The row counts reach every shape of tile, both of dot products and of panels."""
    alone, together = (native_kernels(stream, dtype) for stream in streams.values())
    weight, bias = randn(211, width, dtype=dtype), randn(211, dtype=dtype)
    for x in (matmul_input(alone, 43, width), randn(43, width)):
        expected = torch.cat([alone.matmul(row[None], [weight], bias) for row in x])
        assert_close(expected / width, F.linear(x.double(), weight.double(), bias.double()) / width)
        for rows in range(2, 44):
            for kernels, blocks in ((alone, [weight]), (together, weight.split(70))):
                assert torch.equal(kernels.matmul(x[:rows], blocks, bias), expected[:rows])


@pytest.mark.parametrize("rows", [3, 33])
def test_a_matmul_keeps_a_nan_in_its_own_row_and_column(kernels, dtype, rows):
    x, weight = matmul_input(kernels, rows, 45), randn(35, 45, dtype=dtype)
    x[1, 0] = weight[33, 0] = torch.nan  # a read past the end of the row before would meet these
    expected = torch.zeros(rows, 35, dtype=torch.bool)
    expected[1] = expected[:, 33] = True
    assert torch.equal(kernels.matmul(x, [weight], None).isnan(), expected)


def test_embedding_reads_every_16_bit_value_and_gives_zeros_for_another_ranks_token(kernels, dtype):
    values = torch.arange(-(2**15), 2**15 + 3).to(torch.int16).view(torch.float16)
    table = (values.view(dtype) if dtype.itemsize == 2 else values.float()).expand(2, -1).clone()
    rows = kernels.embedding(torch.tensor([4, 5, 6, 7], dtype=torch.int32), table, 5)
    torch.testing.assert_close(rows[1:3], table.float(), atol=0, rtol=0, equal_nan=True)
    assert not rows[[0, 3]].any()


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (3, 577), (40, 1025)])
def test_add_rms_norm(kernels, dtype, rows, width):
    x, residual, norm = randn(rows, width), randn(rows, width), Norm(randn(width, dtype=dtype), EPS)
    assert_close(kernels.add_rms_norm(None, residual, norm), rms_norm(residual.double(), norm))
    total = x + residual
    assert_close(kernels.add_rms_norm(x, residual, norm), rms_norm(total.double(), norm))
    assert torch.equal(residual, total)


@pytest.mark.parametrize(("rows", "width"), [(1, 7), (40, 1537)])
def test_silu_mul(kernels, rows, width):
    gate_up = unaligned(torch.randn(rows, 2 * width) * 5)
    gate_up[0, :4] = torch.tensor([-200, 200, -87.5, 0])
    gate, up = gate_up.double().chunk(2, -1)
    assert_close(kernels.silu_mul(gate_up), F.silu(gate) * up)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_reaches_its_own_row_and_no_other(kernels, dtype, value):
    x, weight = randn(3, 50), randn(50, dtype=dtype)
    x[1, 5] = value
    normed = kernels.add_rms_norm(None, x, Norm(weight, EPS))
    for out in (normed, kernels.silu_mul(x), kernels.matmul(normed, [weight[None]], None)):
        assert out.isfinite().all(1).tolist() == [True, False, True]


class Experts:
    """Random experts, each matrix in memory of its own."""

    def __init__(self, dtype, count, top_k, hidden, width, shared):
        self.config = ExpertsConfig(count=count, top_k=top_k, width=width, normalizes=not shared)
        self.gate_up = [
            unaligned(torch.randn(width, hidden) / hidden**0.5, dtype) for _ in range(2 * count)
        ]
        self.down = [
            unaligned(torch.randn(hidden, width) / width**0.5, dtype) for _ in range(count)
        ]

    def on(self, kernels):
        return kernels.experts(self.config, self.gate_up, self.down)

    def expected(self, *inputs):
        config = self.config
        weights = (torch.cat(w).unflatten(0, (config.count, -1)) for w in (self.gate_up, self.down))
        return mixture(*inputs, *weights, config.top_k, config.normalizes)


@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "width", "shared"),
    [(1, 1, 3, 1, False), (19, 3, 70, 37, True), (4, 4, 33, 16, False)],
)
def test_experts_and_that_a_row_has_the_same_bits_alone(
    streams, dtype, count, top_k, hidden, width, shared
):
    alone, together = (native_kernels(stream, dtype) for stream in streams.values())
    experts, rows = Experts(dtype, count, top_k, hidden, width, shared), 23
    x, logits = matmul_input(alone, rows, hidden), randn(rows, count + shared)
    inputs = x, logits, randn(rows, hidden) if shared else None
    out = experts.on(together)(*inputs)
    assert_close(out, experts.expected(*inputs), x.dtype)
    for row in range(rows):
        own = (None if each is None else each[row : row + 1] for each in inputs)
        assert torch.equal(experts.on(alone)(*own)[0], out[row])


def test_logits_that_are_not_finite_stay_in_bounds_and_in_their_own_rows(kernels, dtype):
    experts, logits = Experts(dtype, 3, 2, 8, 8, True), randn(5, 4)
    logits[0], logits[1, 2], logits[2, 0], logits[3, 3] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.inf,
    )
    out = experts.on(kernels)(matmul_input(kernels, 5, 8), logits, randn(5, 8))
    assert out[:4].isnan().all()
    assert out[4].isfinite().all()


class Sequences:
    """Random queries, keys and values, on shuffled pages whose unused slots hold NaN."""

    def __init__(self, lengths, heads, kv_heads, head_dim, dtype, normed=False, window=0):
        self.heads, self.kv_heads, self.window = heads, kv_heads, window
        self.qkv = [torch.randn(length, heads + 2 * kv_heads, head_dim) for length in lengths]
        counts = [-(-length // 16) for length in lengths]
        self.pages = [part.tolist() for part in torch.randperm(sum(counts)).split(counts)]
        nans = torch.full((16 * sum(counts), 2 * kv_heads, head_dim), torch.nan)
        self.cache = unaligned(nans, dtype)
        self.rope = Rope(unaligned(torch.rand(head_dim // 2)), 1.1)
        self.norms = [Norm(randn(head_dim, dtype=dtype), EPS) if normed else None for _ in "qk"]

    def step(self, kernels, *spans):
        """Each span is (sequence, start, stop). Spans of one token come first."""
        rows = [Row([0] * (stop - start), start, self.pages[i]) for i, start, stop in spans]
        batch = forward_batch(rows)
        qkv = unaligned(torch.cat([self.qkv[i][start:stop] for i, start, stop in spans]).flatten(1))
        attend = kernels.attention(batch, self.rope, self.heads)
        return attend(qkv, self.cache, *self.norms, self.window)

    def expected(self, index):
        q, k, v = self.qkv[index].double().split([self.heads, self.kv_heads, self.kv_heads], 1)
        cos, sin = (each[:, None] for each in rope_cos_sin(self.rope, torch.arange(len(q))))

        def turned(x, norm):
            low, high = rms_norm(x, norm).chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        k, v = (each.to(self.cache.dtype).double() for each in (turned(k, self.norms[1]), v))
        heads_first = (each.transpose(0, 1) for each in (turned(q, self.norms[0]), k, v))
        seen = torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - (self.window or len(q)))
        out = F.scaled_dot_product_attention(*heads_first, seen, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "normed", "window"),
    [
        (9, 3, 64, False, 0),
        (2, 2, 6, True, 0),
        (5, 1, 88, True, 0),
        (3, 1, 6, False, 1),
        (2, 1, 8, False, 267),
    ],
)
def test_attention(kernels, dtype, heads, kv_heads, head_dim, normed, window):
    data = Sequences([1, 18, 531, 70], heads, kv_heads, head_dim, dtype, normed, window)
    steps = [
        [(1, 0, 17), (2, 0, 259)],
        [(0, 0, 1), (1, 17, 18), (2, 259, 530), (3, 0, 69)],
        [(2, 530, 531), (3, 69, 70)],
    ]
    expected = [data.expected(index) for index in range(4)]
    for spans in steps:
        rows = torch.cat([expected[index][start:stop] for index, start, stop in spans])
        assert_close(data.step(kernels, *spans), rows, dtype)


@pytest.mark.parametrize("window", [0, 7, 263])
def test_attention_has_the_same_bits_however_a_prompt_is_cut_and_on_any_threads(
    streams, dtype, window
):
    alone, together = (native_kernels(stream, dtype) for stream in streams.values())
    data = Sequences([560, 40], 6, 2, 24, dtype, window=window)
    whole = data.step(alone, (0, 0, 560))
    data.cache.fill_(torch.nan)
    cuts = list(accumulate([0, 1, 1, 14, 3, 236, 1, 1, 5, 251, 2, 1, 43, 1]))
    for start, stop in pairwise(cuts):
        beside = [(1, 0, 40)] * (start % 2)
        out = data.step(together, (0, start, stop), *beside)
        assert torch.equal(out[: stop - start], whole[start:stop])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("head", [0, 1, 2], ids=["query", "key", "value"])
def test_attention_carries_a_value_that_is_not_finite(kernels, dtype, head, value):
    data = Sequences([20, 20], 1, 1, 8, dtype)
    data.qkv[0][19 if head == 0 else 3, head, 1] = value
    out = data.step(kernels, (0, 0, 20), (1, 0, 20))
    assert not out[19].isfinite().all()
    assert out[20:].isfinite().all()


def test_the_cache_rounds_as_torch_does(kernels, dtype):
    edges = [65504, 65519.9, 65520, 1e38, 2**-14, 2**-24, 2**-25, 1 + 2**-8, 1 + 3 * 2**-11, 0]
    spread = torch.randn(244) * 10 ** torch.linspace(-9, 5, 244)
    values = torch.cat([torch.tensor([*edges, torch.nan, -torch.inf]), spread])
    data = Sequences([1], 1, 1, 256, dtype)
    data.qkv[0][0, 2] = values
    data.step(kernels, (0, 0, 1))
    stored = data.cache.flatten()[16 * 256 :][:256]
    torch.testing.assert_close(stored, values.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("width", "heights"), [(1, [1, 1]), (31, [5, 19]), (577, [131, 64])])
def test_lora(kernels, dtype, width, heights):
    def int32(values):
        return torch.tensor(values, dtype=torch.int32)

    ranks, slots = [[3, 0], [16, 9], [8, 33]], int32([3, 0, 1, 1, 3, *[2] * 19, 1, 0])
    weights = random_slots(lambda *shape: randn(*shape, dtype=dtype), int32, width, heights, ranks)
    x, y = matmul_input(kernels, len(slots), width), randn(len(slots), sum(heights))
    expected, alone = adapted(slots, x, y, weights), y.clone()
    kernels.lora(slots).add(x, y, weights)
    assert_close(y, expected)
    for row in range(len(slots)):
        kernels.lora(slots[row : row + 1]).add(x[row : row + 1], alone[row : row + 1], weights)
    assert torch.equal(y, alone)


def test_an_adapters_embedding_and_head(kernels, dtype):
    int32, values = partial(torch.tensor, dtype=torch.int32), partial(randn, dtype=dtype)
    slots, ids = int32([1, 0, 2, 3, *[1] * 18, 3]), int32([5, 6, 7, 41, 4, 42, *range(5, 22)])
    lora, saved = kernels.lora(slots), adapters.random_saved(values, int32, 37, 77)
    x, y = adapters.one_hot(ids, 5, 37), randn(len(slots), 77)
    weights = random_slots(values, int32, 37, [77], [[17], [3], [0]])
    expected = adapted(slots, x, adapters.replaced(slots, x, y, saved.matrices.mT), weights)
    lora.replace_embedding(ids, y, saved, 5)
    lora.add_embedding(ids, y, weights, 5)
    assert_close(y, expected)
    x, y = matmul_input(kernels, len(slots), 77), randn(len(slots), 37)
    expected = adapters.replaced(slots, x, y, saved.matrices)
    lora.replace_logits(x, y, saved)
    assert_close(y, expected)
