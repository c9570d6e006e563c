from server.platforms.torch_ops.hybrid import TorchHybrid
from tests.simulator.stand_ins import stands_in


@stands_in("qkv_ptr", "gates_ptr")
def _split_gates_kernel(a):
    qkv, gates = TorchHybrid().split_gates(a.projected_ptr, a.SIZE // a.HEAD_DIM, a.HEAD_DIM)
    a.qkv_ptr.copy_(qkv)
    a.gates_ptr.copy_(gates)


@stands_in("x_ptr")
def _sigmoid_mul_kernel(a):
    TorchHybrid().sigmoid_mul(a.gates_ptr.float(), a.x_ptr)
