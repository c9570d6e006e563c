"""The delta net's kernels against transformers' own rule and convolution."""

import math

import pytest
import torch
from torch.nn.functional import silu, softplus

from server.core.config import DeltaNetConfig
from server.core.kernels import DeltaWeights
from server.layers.delta_net import state_sizes
from server.platforms.cuda.kernels.delta_net import delta_rule
from server.platforms.torch_ops.hybrid import _unpack
from tests.support.cuda_targets import TOLERANCE

SIZES = {"key_heads": 2, "value_heads": 4, "key_dim": 6, "value_dim": 5, "taps": 3}


class Net:
    def __init__(self, target, tokens, **changes):
        self.target, self.config = target, DeltaNetConfig(**SIZES | changes)
        net, randn = self.config, target.randn
        vectors = (randn(n).float() for n in (net.value_heads, net.value_heads, net.value_dim))
        self.weights = DeltaWeights(net, randn(net.channels, 1, net.taps), *vectors, 1e-6)
        self.weights.a_log.sub_(2)
        self.qkvz = randn(tokens, net.channels + net.value_heads * net.value_dim)
        self.ba = randn(tokens, 2 * net.value_heads)
        self.states = torch.zeros(5, sum(state_sizes(net)), device=target.device)

    def run(self, tokens, reads, writes, starts=None):
        indices = [values and self.target.int32(values) for values in (reads, writes, starts)]
        inputs = self.qkvz[tokens], self.ba[tokens], self.states
        return self.target.run(delta_rule, self.target.capability, self.weights, *inputs, *indices)

    def expected(self, tokens, operands=torch.float32):
        """Return transformers' outputs for one sequence made of these tokens.

        A prefill rounds q, k and v to the tensor cores' type, `operands`. The norm magnifies that
        where an output nearly cancels, so a comparison of single values needs it here too.
        """
        from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

        net = self.config
        conv, a_log, dt_bias, norm = (weight.cpu().float() for weight in self.weights[1:5])
        qkv, z, b, a = _unpack(net, self.qkvz[tokens].cpu().float(), self.ba[tokens].cpu().float())
        mixed = theirs.causal_conv1d_fn(qkv.t()[None], conv[:, 0], activation="silu").mT
        q, k, v = mixed.tensor_split([net.key_heads * net.key_dim * n for n in (1, 2)], 2)
        q, k = (x.unflatten(2, (-1, net.key_dim)) for x in (q, k))
        q, k, v = (x.to(operands).float() for x in (theirs.l2norm(q), theirs.l2norm(k), v))
        gates = -a_log.exp() * softplus(a + dt_bias)[None], b.sigmoid()[None]
        out, _ = theirs.torch_chunk_gated_delta_rule(
            q, k, v.unflatten(2, (-1, net.value_dim)), *gates
        )
        return torch.rms_norm(out[0], [net.value_dim], norm, 1e-6).flatten(1) * silu(z)


def assert_rows_close(actual, expected):
    """Compare whole rows, since the matmuls' rounding is relative to a row, not to one value."""
    errors = (actual.cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < TOLERANCE[actual.dtype]


@pytest.mark.parametrize(
    "changes",
    [
        {"key_heads": 1, "value_heads": 2},
        pytest.param({"grouped": True}, marks=pytest.mark.slow),
        pytest.param({"key_dim": 128, "value_dim": 40, "taps": 4}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_chunks_and_decodes_go_on_from_any_slot(target, changes):
    net = Net(target, 10, **changes)
    first = net.run([0, 1, 2, 5, 6], [0, 0], [0, 3, 1, 0, 2], [0, 3, 5])  # slot 3 is a snapshot
    target.assert_close(first, torch.cat((net.expected([0, 1, 2]), net.expected([5, 6]))))
    second = net.run([7, 8, 3, 4], [2, 3, 1], [2, 0, 0, 1], [0, 2])
    decodes = [net.expected(history)[-1:] for history in ([5, 6, 7], [0, 1, 8])]
    target.assert_close(second, torch.cat([*decodes, net.expected(range(5), target.dtype)[3:]]))
    target.assert_close(net.run([9], [1], [1])[0], net.expected([0, 1, 2, 3, 4, 9])[-1])
    assert not net.states[[0, 4]].any()


def test_a_drafts_tokens_go_on_from_each_other(target):
    net = Net(target, 9, key_heads=1, value_heads=2)
    net.run([0], [0], [1])
    out = net.run([1, 2, 3, 5, 6, 7, 8], [1, -1, -1, 0, -1, 0], [1, 2, 3, 0, 0, 0, 0], [0, 2])
    histories = [0, 1, 2, 3], [5, 6], [7, 8]
    target.assert_close(out, torch.cat([net.expected(history) for history in histories])[1:])
    target.assert_close(net.run([4], [2], [0])[0], net.expected([0, 1, 2, 4])[-1])


def test_an_infinite_gate_gives_nan_in_its_own_row(target):
    net = Net(target, 3, key_heads=1, value_heads=1)
    net.ba[0, 0], net.ba[1, 1] = math.inf, -math.inf
    out = net.run([0, 1, 2], [0, 0, 0], [0, 0, 0])
    assert out[:2].isnan().all()
    target.assert_close(out[2:], net.expected([2]))


@pytest.mark.parametrize(
    "changes",
    [
        {"key_heads": 1, "value_heads": 1, "key_dim": 32, "value_dim": 32, "taps": 4},
        pytest.param({"key_dim": 128, "value_dim": 128, "taps": 4}, marks=pytest.mark.exhaustive),
    ],
    ids=["small", "qwen"],
)
def test_chunks_of_several_tiles_store_a_state_after_any_token(target, changes):
    net, saved = Net(target, 207, **changes), {63: 1, 69: 2, 70: 3, 134: 4}
    net.weights.a_log.sub_(2)  # so that a state lasts for several tiles
    writes = [saved.get(token, 0) for token in range(203)]
    out = net.run(list(range(203)), [0, 0], writes, [0, 135, 203])
    assert_rows_close(out, torch.cat((net.expected(range(135)), net.expected(range(135, 203)))))
    out = net.run([203, 204, 205, 206], [1, 2, 3, 4], [0, 0, 0, 0])
    histories = [[*range(last + 1), token] for token, last in enumerate(saved, 203)]
    assert_rows_close(out, torch.stack([net.expected(history)[-1] for history in histories]))


def test_a_repeated_token_that_never_decays_does_not_overflow(target):
    net = Net(target, 64, key_heads=1, value_heads=1, key_dim=32, value_dim=32)
    net.qkvz[:], net.ba[:] = net.qkvz[0].clone(), 9
    net.weights.a_log.fill_(-20)
    target.assert_close(net.run(list(range(64)), [0], [0] * 64, [0, 64]), net.expected(range(64)))


def test_an_infinite_gate_gives_nan_in_its_own_chunk(target):
    net = Net(target, 6, key_heads=1, value_heads=1)
    net.ba[1, 0], net.ba[5, 1] = math.inf, -math.inf
    out = net.run(list(range(6)), [0, 0, 0], [0] * 6, [0, 2, 4, 6])
    assert out[[1, 5]].isnan().all()
    target.assert_close(out[2:4], net.expected([2, 3]))
