"""Adapters that PEFT makes, its answers for them, and a rank that serves them in this process."""

import copy
import warnings
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from launcher import Settings
from launcher.checkpoint.adapters.folder import open_listed
from launcher.checkpoint.resolve import resolve
from launcher.tasks.progress import Progress
from launcher.wiring import checkpoint_options
from launcher.worker.adapters import AdapterStore
from server.core.kernels import ExpertsLora, LoraWeights, SavedMatrices
from tests.support import engine
from tests.support.experts import mixture
from tests.support.models import reference_logprobs

# Between them: every module, ranks that fill no vector, and each of PEFT's ways to scale.
RECIPES = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "patterns": {
        "r": 3,
        "lora_alpha": 5,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
        "rank_pattern": {"v_proj": 17, r"layers\.1\.mlp\.up_proj": 1},
        "alpha_pattern": {"^model.layers.0.mlp.down_proj": 11, "proj": 1000},
    },
    "head": {"r": 2, "target_modules": r"lm_head|.*\.1\.self_attn\.(k|o)_proj"},
}
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BOTH = ["embed_tokens", "lm_head"]
VOCABULARY_RECIPES = {
    "both": {"target_modules": ["q_proj"], "modules_to_save": BOTH},
    "head": {"r": 17, "target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    "embedding": {"r": 3, "target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    "low-rank": {"r": 2, "target_modules": BOTH},
}
EXPERT_RECIPES = {
    "seven": {"r": 3, "target_modules": SEVEN},
    "linear": {"r": 16, "target_modules": "all-linear", "rank_pattern": {"gate.weight": 2}},
    "down": {
        "target_modules": ["o_proj"],
        "target_parameters": ["1.mlp.experts.down_proj"],
        "rank_pattern": {"experts.down_proj": 5},
    },
}


class Tuned(NamedTuple):
    model: Any
    folder: Path


def tune(base, folder, seed=0, **config):
    from peft import LoraConfig, get_peft_model

    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
        model = get_peft_model(copy.deepcopy(base), LoraConfig(**copy.deepcopy(config))).eval()
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.1, generator=generator)
            elif "modules_to_save" in name:
                parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
        model.save_pretrained(folder)
    return Tuned(model, Path(folder))


def tune_all(base, folder, recipes=RECIPES):
    return {
        name: tune(base, folder / name, seed, **recipe)
        for seed, (name, recipe) in enumerate(recipes.items())
    }


def assert_scores(model, prompt, output, logprobs, tolerance=2e-4):
    """`logprobs` are of every token but the prompt's first, or of the output alone."""
    tokens = [*prompt, *output]
    expected = reference_logprobs(model, tokens)[torch.arange(len(tokens) - 1), tokens[1:]]
    assert len(logprobs) in (len(output), len(expected))
    ours = torch.tensor(logprobs)
    torch.testing.assert_close(ours, expected[-len(ours) :], atol=tolerance, rtol=0)


def load(folder, tuned, slots=3, dtype="auto", **options):
    """The adapters' ids count from 1."""
    paths = {name: str(each.folder) for name, each in tuned.items()}
    settings = Settings(
        model_path=str(folder), lora_paths=paths, max_loras_per_batch=slots, dtype=dtype
    )
    base = resolve(checkpoint_options(settings))
    folders, capacity = open_listed(base, paths.items())
    loaded = engine.load(base.weights.plan, lora=capacity, **{"max_total_tokens": 1024} | options)
    plans = {id: each.fetch(Progress()) for id, each in enumerate(folders, 1)}
    store = AdapterStore(loaded.runner.device.ops)
    store.read(plans, base.weights.plan.spec(), base.weights.plan.dtype, engine.ignore_progress)
    assert store.check(list(plans), loaded.runner) is None
    return loaded


def requests_for(adapters, length=21):
    """Their prompts begin alike, so a prefix that crossed adapters would show."""
    return [
        replace(engine.request(i, range(length + i), 0, i % 2 or None, max_new_tokens=4), adapter=a)
        for i, a in enumerate(adapters)
    ]


def generate(loaded, requests, **options):
    slots = loaded.runner.model.lora.count
    return engine.generate(
        loaded, *requests, adapter_slots=slots, **{"chunked_prefill_size": 16} | options
    )


def assert_as_peft(loaded, base, tuned, tolerance=2e-4):
    models = [base, *(each.model for each in tuned.values())]
    requests = requests_for([*range(len(models)), 1, len(tuned), 0])
    for request, outputs in zip(requests, generate(loaded, requests), strict=True):
        scores = [score.logprob for o in outputs for score in o.prompt_logprobs or ()]
        scores += [o.logprobs.logprob for o in outputs]
        tokens = [o.token for o in outputs]
        assert_scores(models[request.adapter], request.prompt, tokens, scores, tolerance)


def random_slots(randn, int32, width, heights, ranks):
    """`ranks` is by slot and part. Past each, A and B hold NaN, as stale values might."""
    most, edges = max(map(max, ranks)), (0, *accumulate(heights))
    a = randn(len(ranks), len(heights), most, width).div_(width**0.5)
    b = randn(len(ranks), most, edges[-1]).div_(most**0.5)
    for slot, own in enumerate(ranks):
        for part, rank in enumerate(own):
            a[slot, part, rank:] = b[slot, rank:, edges[part] : edges[part + 1]] = torch.nan
    return LoraWeights(a, b, int32(ranks), int32(edges), edges)


def adapted(slots, x, y, weights):
    """One row at a time, in float64."""
    x, y, a, b = (each.cpu().double().clone() for each in (x, y, weights.a, weights.b))
    for row, slot in enumerate(slots.tolist()):
        for part, (start, stop) in enumerate(pairwise(weights.host_edges) if slot else ()):
            rank = int(weights.ranks[slot - 1, part])
            y[row, start:stop] += a[slot - 1, part, :rank] @ x[row] @ b[slot - 1, :rank, start:stop]
    return y


def random_expert_lora(randn, int32, slots, down, ranks):
    """`down` is [experts, hidden, width], and `ranks` has each slot's for gate_up and for down."""
    (count, hidden, width), layers = down.shape, []
    for index, sizes in enumerate([(hidden, [2 * width]), (width, [hidden])]):
        by_slot = [[pair[index]] for pair in ranks]
        weights = random_slots(randn, int32, *sizes, [r for r in by_slot for _ in range(count)])
        layers.append(weights._replace(b=weights.b / 2, ranks=int32(by_slot)))
    return ExpertsLora(int32(slots), *layers)


def adapted_mixture(x, logits, shared, gate_up, down, top_k, normalizes, lora):
    """Merge each adapter into the experts, and take each row from its own adapter's mixture."""
    out = mixture(x, logits, shared, gate_up, down, top_k, normalizes)
    for slot in range(len(lora.down.ranks)):
        merged, entries = [], slice(slot * len(down), (slot + 1) * len(down))
        for base, (a, b, ranks, *_) in ((gate_up, lora.gate_up), (down, lora.down)):
            rank = int(ranks[slot, 0])
            merged.append(base + b[entries, :rank].double().mT @ a[entries, 0, :rank].double())
        rows = lora.adapter_slots.cpu() == slot + 1
        out[rows] = mixture(x, logits, shared, *merged, top_k, normalizes)[rows]
    return out


def random_saved(randn, int32, height, width):
    """The second of three slots has no matrix, and holds NaN as stale values might."""
    matrices = randn(3, height, width).div_(width**0.5)
    matrices[1] = torch.nan
    return SavedMatrices(matrices, int32([1, 0, 1]))


def replaced(slots, x, y, matrices):
    """Compute x Wᵀ for the rows whose slots have a matrix in `random_saved`, in float64."""
    x, y, matrices = (each.cpu().double().clone() for each in (x, y, matrices))
    for row, slot in enumerate(slots.tolist()):
        if slot in (1, 3) and x[row].any():
            y[row] = matrices[slot - 1] @ x[row]
    return y


def one_hot(input_ids, vocab_start, vocab_size):
    """Return the input of which a lookup is the product. Another rank's token gives zeros."""
    return (input_ids.cpu()[:, None] == torch.arange(vocab_size) + vocab_start).double()
