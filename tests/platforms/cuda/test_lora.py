from contextlib import nullcontext

import pytest

from benchmarks import checkpoints
from benchmarks.adapters import save_adapter
from server.platforms.cuda.kernels import lora_vocabulary
from server.platforms.cuda.kernels.lora import add_lora
from tests.simulator import CUDA, Simulator
from tests.support import adapters, engine
from tests.support.adapters import Tuned, adapted, generate, load, random_slots, requests_for
from tests.support.cuda_targets import NEEDS_GPU
from tests.support.triton_experts import routed_experts


@pytest.mark.parametrize(
    ("slots", "width", "heights", "ranks"),
    [
        ([2, 0, 1, 2], 37, [5, 19], [[3, 0], [1, 17]]),
        pytest.param([0] * 31 + [1] * 3, 1100, [272, 16], [[16, 8]], marks=pytest.mark.slow),
    ],
    ids=["odd-sizes", "several-tiles"],
)
def test_each_row_gets_its_own_slots_term(target, slots, width, heights, ranks):
    weights = random_slots(target.randn, target.int32, width, heights, ranks)
    x, y = target.randn(len(slots), width), target.randn(len(slots), sum(heights))
    expected = adapted(slots := target.int32(slots), x, y, weights)
    target.run(add_lora, slots, x, y, weights)
    target.assert_close(y, expected)


def test_the_embedding_of_a_rank_that_has_part_of_the_vocabulary(target):
    slots, ids = target.int32([1, 0, 2, 3, 1, 3, 3]), target.int32([5, 6, 7, 13, 4, 14, 5])
    x, y = adapters.one_hot(ids, 5, 9), target.randn(7, 261)
    saved = adapters.random_saved(target.randn, target.int32, 9, 261)
    expected = adapters.replaced(slots, x, y, saved.matrices.mT)
    target.run(lora_vocabulary.replace_embedding, slots, ids, y, saved, 5)
    target.assert_close(y, expected)
    weights = random_slots(target.randn, target.int32, 9, [261], [[17], [3], [0]])
    expected = adapted(slots, x, y, weights)
    target.run(lora_vocabulary.add_embedding, slots, ids, y, weights, 5)
    target.assert_close(y, expected)


def test_only_rows_with_their_own_head_get_new_logits(target):
    slots = target.int32([3, 0, 2, *[1] * 30, 3])
    x, y = target.randn(len(slots), 70), target.randn(len(slots), 67)
    saved = adapters.random_saved(target.randn, target.int32, 67, 70)
    expected = adapters.replaced(slots, x, y, saved.matrices)
    target.run(lora_vocabulary.replace_logits, slots, x, y, saved)
    target.assert_close(y, expected)


@pytest.mark.parametrize(
    ("slots", "count", "hidden", "width"),
    [
        ([2, 0, 1], 3, 20, 27),
        pytest.param([1, 2, 0] * 6, 2, 264, 136, marks=pytest.mark.exhaustive),
    ],
    ids=["odd-sizes", "several-tiles"],
)
def test_each_choice_gets_the_term_of_its_expert_and_slot(target, slots, count, hidden, width):
    x, logits = target.randn(len(slots), hidden), target.randn(len(slots), count)
    gate_up = target.randn(count, 2 * width, hidden) / hidden**0.5
    down = target.randn(count, hidden, width) / width**0.5
    lora = adapters.random_expert_lora(target.randn, target.int32, slots, down, [(17, 3), (0, 5)])
    inputs = x, logits, None, gate_up, down, 2, True, lora
    target.assert_close(target.run(routed_experts, *inputs), adapters.adapted_mixture(*inputs))


@pytest.mark.parametrize(
    "place",
    [pytest.param(Simulator, marks=pytest.mark.slow), pytest.param(nullcontext, marks=NEEDS_GPU)],
    ids=["simulated", "real"],
)
@pytest.mark.usefixtures("inference_mode")
def test_more_adapters_than_slots_against_the_cpu(tmp_path, place):
    """The CPU is held to PEFT, which a machine with a GPU need not have."""
    checkpoints.generate(folder := tmp_path / "model", 128, 2, 2, 1, 192, 320, False)
    tuned = {f"rank{rank}": Tuned(None, tmp_path / str(rank)) for rank in (3, 16, 40)}
    for each in tuned.values():
        save_adapter(each.folder, engine.plan_for(folder).spec(), int(each.folder.name), 0, 0.1)
    requests = requests_for([0, 1, 2, 3, 1, 3])

    def logprobs(**options):
        results = generate(load(folder, tuned, 2, "float32", **options), requests)
        return [output.logprobs.logprob for outputs in results for output in outputs]

    expected = logprobs(attention_backend="torch_native")
    with place():
        assert logprobs(cuda_graph_max_bs=4, **CUDA) == pytest.approx(expected, abs=2e-3)
