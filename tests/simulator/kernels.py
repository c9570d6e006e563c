"""Torch stand-ins for the Triton kernels and for cuBLAS's FP8 matmul.

Triton's interpreter takes a second per step, so the simulator runs these unless TRITON_INTERPRET is
set. The kernels' own tests hold both to the same answers. Each takes its kernel's arguments as `a`.
"""

import math
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn.functional import silu, softplus

from server.layers.parameters import Packing
from server.layers.quantization.packed import PackedStack
from server.platforms.cuda.fp8 import quantize_in_torch
from server.platforms.torch_ops.packed import dequantize

STAND_INS = {}  # kernel name -> the function, and the arguments that it writes


def stands_in(*written):
    def register(function):
        def run(arguments):
            function(SimpleNamespace(**arguments))

        STAND_INS[function.__name__] = run, written

    return register


def _norm(x, weight, a):
    if weight is None:
        return x
    return x * (x.square().mean(-1, True) + a.eps).rsqrt() * (weight.float() + a.OFFSET)


@stands_in("residual_ptr", "out_ptr")
def _rms_norm_kernel(a):
    a.out_ptr.copy_(_norm(a.residual_ptr.add_(a.x_ptr).float(), a.weight_ptr, a))


@stands_in("out_ptr")
def _silu_mul_kernel(a):
    gate, up = a.gate_up_ptr.float().chunk(2, 1)
    a.out_ptr.copy_(silu(gate) * up)


@stands_in("qkv_ptr", "cache_ptr")
def _rope_and_store_kernel(a):
    def rotate(x):
        low, high, rest = x.tensor_split((a.PAIRS, 2 * a.PAIRS), -1)
        cos, sin = a.cos_ptr[:, None], a.sin_ptr[:, None]
        return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1)

    q, k, v = a.qkv_ptr.float().split((a.HEADS, a.KV_HEADS, a.KV_HEADS), 1)
    kv = torch.cat((rotate(_norm(k, a.k_norm_ptr, a)), v), 1)
    a.qkv_ptr[:, : a.HEADS] = rotate(_norm(q, a.q_norm_ptr, a))
    a.cache_ptr.index_copy_(0, a.slot_mapping_ptr.long(), kv.to(a.cache_ptr.dtype))


def _attend(a, q, sequence):
    length = int(a.seq_lens_ptr[sequence])
    positions = torch.arange(length)
    slots = a.table_ptr[sequence, positions // a.PAGE_SIZE] * a.PAGE_SIZE + positions % a.PAGE_SIZE
    k, v = a.cache_ptr.index_select(0, slots).float().repeat_interleave(a.GROUP, 1).chunk(2, 1)
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (a.SCALE * math.log(2))
    future = positions > positions[length - len(q) :, None]
    past = positions <= positions[length - len(q) :, None] - (a.WINDOW or length)
    weights = (scores + scores * 0).masked_fill(future | past, -math.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)


@stands_in("partial_ptr", "lse_ptr")
def _decode_kernel(a):
    for sequence, q in enumerate(a.q_ptr):
        a.partial_ptr[sequence, :, 0] = _attend(a, q[None], sequence)[0]  # all in the first split


@stands_in("out_ptr")
def _merge_kernel(a):
    a.out_ptr.copy_(a.partial_ptr[:, :, 0])


@stands_in("out_ptr")
def _prefill_kernel(a):
    for sequence in range(len(a.seq_lens_ptr)):
        rows = slice(*a.starts_ptr[sequence : sequence + 2].tolist())
        a.out_ptr[rows] = _attend(a, a.q_ptr[rows], sequence)


@stands_in("topk_ids_ptr", "topk_weights_ptr")
def _route_kernel(a):
    logits = a.logits_ptr[:, : a.EXPERTS].float()
    shares, chosen = (logits + logits * 0).softmax(1).topk(a.TOP_K)
    a.topk_ids_ptr.copy_(chosen)
    a.topk_weights_ptr.copy_(shares / shares.sum(1, True) if a.RENORMALIZE else shares)


@stands_in("members_ptr", "sizes_ptr")
def _group_kernel(a):
    for expert, members in enumerate(a.members_ptr):
        choices = (a.topk_ids_ptr.flatten() == expert).nonzero()[:, 0]
        members[: len(choices)], a.sizes_ptr[expert] = choices, len(choices)


@stands_in("out_ptr")
def _expert_matmul_kernel(a):
    for weight, members, size in zip(a.weights_ptr, a.members_ptr, a.sizes_ptr, strict=True):
        choices = members[:size].long()
        product = a.x_ptr[choices // a.PER_ROW].float() @ weight.float().t()
        a.out_ptr[choices] = product.to(a.out_ptr.dtype)


@stands_in("out_ptr")
def _packed_matmul_kernel(a):
    sizes = (a.height, a.width, a.block_height, a.group_size, a.skip)
    values = a.values_ptr.view(torch.float8_e4m3fn) if a.LAYOUT == "fp8" else a.values_ptr
    roles = [t if t is None else [t] for t in (values, a.scales_ptr, a.zeros_ptr, a.indices_ptr)]
    stack = PackedStack(Packing(a.LAYOUT, *sizes, a.ZERO_BIAS), roles)
    weights = torch.cat([dequantize(matrix) for matrix in stack.matrices(a.EXPERTS * a.PARTS)])
    for expert, weight in enumerate(weights.chunk(a.EXPERTS)):
        rows = torch.arange(a.tokens)
        if a.members_ptr is not None:
            rows = a.members_ptr[expert, : a.sizes_ptr[expert]].long()
        a.out_ptr[rows] = (a.x_ptr[rows // a.PER_ROW].float() @ weight.t()).to(a.out_ptr.dtype)


@stands_in("out_ptr")
def _combine_kernel(a):
    total = (a.results_ptr.view(-1, a.TOP_K, a.SIZE) * a.topk_weights_ptr[:, :, None]).sum(1)
    if a.shared_ptr is not None:
        logit = a.logits_ptr[:, -1:].float()
        total += (logit + logit * 0).sigmoid() * a.shared_ptr
    a.out_ptr.copy_(total)


def _spans(a, sequences):
    """Return each sequence's tokens."""
    chunks = [a.decodes + start for start in a.starts_ptr[: sequences - a.decodes + 1].tolist()]
    edges = [*range(a.decodes), *(chunks if sequences > a.decodes else [sequences])]
    spans, first = [list(range(*span)) for span in pairwise(edges)], 0
    for sequence, read in enumerate(a.reads_ptr.tolist()):
        if read < 0:  # this token continues the previous sequence
            spans[first].append(spans[sequence].pop())
        else:
            first = sequence
    return spans


def _by_key_head(a, x, first, step, size):
    """Gather `size` columns for each key head. The heads are `step` apart."""
    columns = first + torch.arange(a.KEY_HEADS)[:, None] * step + torch.arange(size)
    return x[:, columns.flatten()].float()


@stands_in("states_ptr", "mixed_ptr")
def _delta_conv_kernel(a):
    keys, values = a.KEY_HEADS * a.KEY_DIM, a.VALUE_HEADS // a.KEY_HEADS * a.VALUE_DIM
    runs = (0, a.QK_STEP, a.KEY_DIM), (a.K, a.QK_STEP, a.KEY_DIM), (a.V, a.VZ_STEP, values)
    inputs = torch.cat([_by_key_head(a, a.qkvz_ptr, *run) for run in runs], 1)
    for history, tokens in zip(a.history_ptr, _spans(a, len(a.history_ptr)), strict=True):
        window = history.view(a.TAPS - 1, -1)
        for token in tokens:
            window = torch.cat((window[1 - a.TAPS :], inputs[token, None]))
            a.mixed_ptr[token] = silu((window * a.weight_ptr[:, 0].t()).sum(0))
            if slot := int(a.writes_ptr[token]):
                a.states_ptr[slot, -len(history) :] = window[1:].flatten()
    qk = a.mixed_ptr[:, : 2 * keys].unflatten(1, (-1, a.KEY_DIM))
    qk *= (qk.square().sum(2, True) + 1e-6).rsqrt()


@stands_in("states_ptr", "out_ptr")
def _delta_rule_kernel(a):
    group, keys = a.VALUE_HEADS // a.KEY_HEADS, a.KEY_HEADS * a.KEY_DIM
    qk, v = a.mixed_ptr.tensor_split([2 * keys], 1)
    q, k = qk.unflatten(1, (-1, a.KEY_DIM, 1)).repeat_interleave(group, 1).chunk(2, 1)
    v, size = v.unflatten(1, (-1, a.VALUE_DIM, 1)), v.shape[1] * a.KEY_DIM
    b, time = (_by_key_head(a, a.ba_ptr, first, a.BA_STEP, group) for first in (0, a.A))
    b, time, a_log = (x + x * 0 for x in (b, time + a.dt_bias_ptr, a.a_log_ptr))
    beta, decay = (x[..., None, None] for x in (b.sigmoid(), (-a_log.exp() * softplus(time)).exp()))
    for read, tokens in zip(a.reads_ptr.tolist(), _spans(a, len(a.reads_ptr)), strict=True):
        state = a.states_ptr[read, :size].view(a.VALUE_HEADS, a.VALUE_DIM, a.KEY_DIM)
        for t in tokens:
            state = state * decay[t]
            state += beta[t] * (v[t] - state @ k[t]) * k[t].mT
            a.out_ptr[t] = (state @ q[t]).flatten() * a.SCALE
            if slot := int(a.writes_ptr[t]):
                a.states_ptr[slot, :size] = state.flatten()


@stands_in("out_ptr")
def _gated_norm_kernel(a):
    z = _by_key_head(a, a.qkvz_ptr, a.Z, a.VZ_STEP, a.VALUE_HEADS // a.KEY_HEADS * a.VALUE_DIM)
    x = a.x_ptr.unflatten(1, (-1, a.VALUE_DIM))
    normed = x * (x.square().mean(2, True) + a.eps).rsqrt() * a.weight_ptr
    a.out_ptr.copy_(normed.flatten(1) * silu(z))


def _adapted(a):
    """Yield (adapter slot, part, rows, rank) for each adapter and part that some row uses."""
    for slot, ranks in enumerate(a.ranks_ptr.tolist()):
        rows = (a.adapters_ptr == slot + 1).nonzero()[:, 0]
        yield from ((slot, part, rows, r) for part, r in enumerate(ranks) if r and len(rows))


@stands_in("xa_ptr")
def _shrink_kernel(a):
    for slot, part, rows, rank in _adapted(a):  # all in the first split
        a.xa_ptr[rows, part, 0, :rank] = (
            a.x_ptr[rows].float() @ a.a_ptr[slot, part, :rank].float().t()
        )


@stands_in("y_ptr")
def _expand_kernel(a):
    for slot, part, rows, rank in _adapted(a):
        columns = slice(*a.edges_ptr[part : part + 2].tolist())
        term = a.xa_ptr[rows, part, 0, :rank] @ a.b_ptr[slot, :rank, columns].float()
        a.y_ptr[rows, columns] += term.to(a.y_ptr.dtype)


@stands_in("out_ptr", "scales_ptr")
def _quantize_kernel(a):
    values, scales = quantize_in_torch(a.x_ptr, a.groups, a.rows)
    a.out_ptr.copy_(values)
    a.scales_ptr.copy_(scales.t())


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None):
    """Multiply, with the checks that torch makes on a GPU for row and block scales."""
    (m, k), n = a.shape, b.shape[1]
    by_row = (scale_a.shape, scale_b.shape) == ((m, 1), (1, n))
    by_block = (scale_a.shape, scale_b.shape) == ((m, k // 128), (k // 128, n // 128))
    rules = {
        "FP8 values and float32 scales": (a.dtype, b.dtype, scale_a.dtype, scale_b.dtype)
        == (torch.float8_e4m3fn,) * 2 + (torch.float32,) * 2,
        "a row-major and b column-major": a.is_contiguous() and b.t().is_contiguous(),
        "sizes that 16 divides": k % 16 == n % 16 == 0,
        "scales by row, or by block with the outer dimension fastest": (
            (by_row and scale_a.is_contiguous() and scale_b.is_contiguous())
            or (by_block and scale_a.stride() == (1, m) and scale_b.t().is_contiguous())
        ),
        "blocks four at a time": by_row or m % 4 == k % 512 == 0,
    }
    for rule, is_kept in rules.items():
        if not is_kept:
            raise RuntimeError(f"_scaled_mm needs {rule}")

    def widen(x, scale):
        for dim in (0, 1):
            scale = scale.repeat_interleave(x.shape[dim] // scale.shape[dim], dim)
        return x.float() * scale

    return (widen(a, scale_a) @ widen(b, scale_b)).to(out_dtype)
