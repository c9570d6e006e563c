from contextlib import nullcontext

import pytest

from benchmarks import checkpoints
from benchmarks.adapters import save_adapter
from server.platforms.cuda.kernels.lora import add_lora
from tests.simulator import CUDA, Simulator
from tests.support import engine
from tests.support.adapters import Tuned, adapted, generate, load, random_slots, requests_for
from tests.support.cuda_targets import NEEDS_GPU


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
