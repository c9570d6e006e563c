import os
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

from tests.support import engine
from tests.support.devices import TorchDevice
from tests.support.models import save_model, tiny_model

# Decodes of unequal length, beside chunks with and without cached tokens before them.
SCRIPT = """
import sys, torch
from tests.support import engine
from tests.support.devices import TorchDevice

def device(backend):
    if backend == "triton":
        from server.platforms.cuda.triton_kernels import TritonKernels
        from tests.support.cuda_targets import use_interpreter

        use_interpreter()
        return TorchDevice(lambda: TritonKernels((9, 0)))
    return None if backend == "native" else TorchDevice()

@torch.inference_mode()
def run(backend):
    loaded = engine.load(engine.plan_for(sys.argv[1]), on=device(backend))
    for cache in loaded.runner.caches:
        cache[32:].fill_(torch.nan)  # what a reused page may hold
    prompts = [range(5, 8), range(40), [9], range(100, 118)]
    requests = [engine.request(i, p, max_new_tokens=3) for i, p in enumerate(prompts)]
    outputs = engine.generate(loaded, *requests, chunked_prefill_size=24)
    return torch.tensor([[(o.token, o.logprobs.logprob) for o in each] for each in outputs])

torch.testing.assert_close(run(sys.argv[2]), run("torch_native"), atol=1e-4, rtol=0)
"""


@pytest.mark.parametrize("backend", ["native", "triton"])
def test_the_whole_model_agrees_with_sdpa(backend, tmp_path):
    if backend == "triton" and version("triton").startswith("3.6"):
        pytest.skip("this Triton's interpreter cannot loop over a loaded value")
    folder = save_model(tiny_model("qwen3"), tmp_path)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", SCRIPT, folder, backend]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_offloaded_layers_share_buffers_and_give_the_same_logits(tiny_folder):
    plan, tokens = engine.plan_for(tiny_folder), list(range(20))
    offloaded = engine.load(plan, on=TorchDevice(), offload_bytes=1 << 30)
    resident = engine.load(plan, on=TorchDevice())
    first, second = offloaded.runner.model.layers
    assert first.mlp.down.weight.blocks[0] is second.mlp.down.weight.blocks[0]
    assert torch.equal(engine.forward(offloaded, tokens), engine.forward(resident, tokens))
