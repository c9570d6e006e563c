"""How far the order of a 4-rank ring moves SmolLM2's logits, beside the canary's tolerance."""

import itertools

import torch
from transformers import AutoModelForCausalLM

from benchmarks.checkpoints import model_folder
from benchmarks.harness import machine, print_table
from server.platforms.cuda.device import CudaDevice
from server.platforms.cuda.fp8 import quantize_in_torch
from server.platforms.torch_ops.device import TorchBackedDevice

RANKS, PROMPTS = 4, 32


def through_fp8(x):
    rows = x.reshape(-1, x.shape[-1])
    values, scales = quantize_in_torch(rows, 1, len(rows))
    return (values.float() * scales).view(x.shape)


def as_on_ranks(linear, is_summed, rounded, ring):
    """Each rank's part is rounded to bfloat16, and so is each sum on the way round the ring."""
    count = RANKS if is_summed else 1
    weights = rounded(linear.weight).chunk(count, 1)

    def forward(x):
        pairs = zip(x.chunk(count, -1), weights, strict=True)
        parts = [(rounded(part) @ weight.t()).bfloat16() for part, weight in pairs]
        first, *others = parts[ring["first"] :] + parts[: ring["first"]]
        return sum(others, first)

    return forward


def distance(logits, expected):
    return (logits - expected).std(-1) / expected.std(-1)


@torch.inference_mode()
def main():
    model = AutoModelForCausalLM.from_pretrained(model_folder("smollm2"), dtype=torch.bfloat16)
    shape, generator = (PROMPTS, CudaDevice.canary_tokens), torch.Generator().manual_seed(0)
    prompts = torch.randint(model.config.vocab_size, shape, generator=generator)
    ring, rows = {}, []
    for name, rounded in (("bfloat16", torch.Tensor.float), ("FP8", through_fp8)):
        for path, module in model.named_modules():
            if path.endswith("proj"):
                is_summed = path.endswith(("o_proj", "down_proj"))
                module.forward = as_on_ranks(module, is_summed, rounded, ring)
        logits = []
        for first in range(RANKS):
            ring["first"] = first
            logits.append(model(prompts).logits.float())
        noise = torch.cat([distance(*pair) for pair in itertools.combinations(logits, 2)])
        unrelated = distance(logits[0], logits[0].roll(1, 0))
        figures = noise.median(), noise.max(), noise.amin(1).max(), unrelated.median()
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    print(machine())
    print_table(["", "median token", "worst token", "best token, worst prompt", "unrelated"], rows)
    print(f"The canary's tolerance is {TorchBackedDevice.tolerance}.")


if __name__ == "__main__":
    main()
