import torch
from torch.nn.functional import silu

from tests.simulator.stand_ins import stands_in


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

    qkv = a.qkv_ptr.view(len(a.qkv_ptr), -1, 2 * a.HALF)
    q, k, v = qkv.float().split((a.HEADS, a.KV_HEADS, a.KV_HEADS), 1)
    kv = torch.cat((rotate(_norm(k, a.k_norm_ptr, a)), v), 1)
    qkv[:, : a.HEADS] = rotate(_norm(q, a.q_norm_ptr, a))
    a.cache_ptr.index_copy_(0, a.slot_mapping_ptr.long(), kv.to(a.cache_ptr.dtype))
