import math

import pytest
import torch

from server.platforms.cuda.kernels.gates import sigmoid_mul, split_gates
from server.platforms.torch_ops.hybrid import TorchHybrid


@pytest.mark.parametrize(("heads", "head_dim"), [(3, 10), (6, 256)])
def test_gates_are_split_from_the_queries(target, heads, head_dim):
    projected = target.randn(2, (2 * heads + 4) * head_dim)
    actual = target.run(split_gates, projected, heads, head_dim)
    expected = TorchHybrid().split_gates(projected, heads, head_dim)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_gates_scale_in_place_and_an_infinite_one_gives_nan(target):
    gates, x = target.randn(2, 1100), target.randn(2, 1100)
    gates[0, 0], gates[0, 1099] = math.inf, -math.inf
    expected = x[1].double() * gates[1].double().sigmoid()
    target.run(sigmoid_mul, gates, x)
    target.assert_close(x[1], expected)
    assert x.isnan().nonzero().tolist() == [[0, 0], [0, 1099]]
