"""Sets up speculation for a `LoadedModel`, which imports this only if speculation is on."""

from typing import NamedTuple

from launcher.checkpoint.plan import DRAFT_MODEL, LoadPlan
from launcher.ipc.messages import RankConfig
from launcher.worker import kv_pool
from server.engine.core import EngineCore, Executor
from server.engine.runner import ModelRunner
from server.engine.scheduler import Scheduler
from server.engine.speculation.core import Drafter, SpeculativeCore
from server.engine.speculation.model import STATES_PER_SEQUENCE, DraftModel, ModelDrafter
from server.engine.speculation.ngram import NgramDrafter
from server.engine.speculation.runner import DraftRunner
from server.layers.parameters import Parameter
from server.layers.quantization.registry import quant_method
from server.layers.weights import Weights
from server.models.decoder import Decoder
from server.models.mtp import MtpLayer
from server.models.spec import MTP, ModelSpec


class Speculation(NamedTuple):
    draft: DraftModel | None  # None for n-gram lookup

    def make_core(
        self, config: RankConfig, scheduler: Scheduler, executor: Executor, *, run_ahead: bool
    ) -> EngineCore:
        tokens, chunk = config.draft_tokens, config.chunked_prefill_size
        drafter: Drafter = (
            ModelDrafter(self.draft, executor, max_tokens=tokens, chunked_prefill_size=chunk)
            if self.draft
            else NgramDrafter(tokens)
        )
        max_rows = config.cuda_graph_max_bs or config.max_running_requests + tokens
        return SpeculativeCore(scheduler, executor, drafter, run_ahead=run_ahead, max_rows=max_rows)


def set_up_speculation(
    runner: ModelRunner,
    plan: LoadPlan,
    layout: list[Parameter],
    weights: Weights,
    config: RankConfig,
    kv_tokens: int,
) -> Speculation:
    """Build the plan's draft model, if it has one, and attach it to the target model's runner."""
    if (draft := plan.draft) is None:
        return Speculation(None)
    device, dtype = weights.device, draft.dtype
    weights = weights._replace(lora=None)  # adapters do not apply to a draft model
    spec = ModelSpec(draft.config, device.group.rank, config.tp_size)
    pool = kv_pool.allocate_pool(spec, draft.dtype, kv_tokens, device)
    model: Decoder
    if draft.is_mtp:
        runner.model.outputs = device.zeros((pool.shape[1], draft.config.hidden_size), dtype)
        model = MtpLayer(spec, weights, runner.model.outputs)
    else:
        method, kernels = quant_method(draft.quantization, layout), device.kernels(dtype)
        weights = weights._replace(quantization=method, kernels=kernels, prefix=DRAFT_MODEL)
        model = Decoder(spec, weights)
    slots = kv_pool.draft_state_slots(plan, config)
    runner.draft = DraftRunner(model, pool, kv_pool.allocate_states(spec, slots, device), runner)
    cost, state_pairs = _relative_cost(plan, layout), slots // STATES_PER_SEQUENCE
    return Speculation(DraftModel(draft.is_mtp, cost, plan.config.vocab_size, state_pairs))


def _relative_cost(plan: LoadPlan, layout: list[Parameter]) -> float:
    """Divide the bytes that the draft model reads for a token by those that the target reads."""
    assert plan.draft is not None
    draft_bytes = target_bytes = 0.0
    for parameter in layout:
        is_draft = parameter.name.startswith((DRAFT_MODEL, MTP))
        config = plan.draft.config if is_draft else plan.config
        nbytes: float = parameter.nbytes
        if parameter.kind == "experts" and config.experts:
            nbytes *= config.experts.top_k / config.experts.count
        elif parameter.kind == "embedding" and not config.tied_head:
            continue
        target_bytes += 0 if is_draft else nbytes
        if is_draft or (plan.draft.is_mtp and parameter.name.startswith(("embed.", "head."))):
            draft_bytes += nbytes
    return draft_bytes / target_bytes
