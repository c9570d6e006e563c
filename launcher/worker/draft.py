"""The draft model in a rank's memory: a smaller model, or the checkpoint's MTP layer."""

from launcher.checkpoint.plan import DRAFT_MODEL, LoadPlan
from launcher.ipc.messages import RankConfig
from launcher.worker import kv_pool
from launcher.worker.weights.readers import torch_dtype
from server.engine.runner import ModelRunner
from server.engine.speculation.model import STATES_PER_SEAT, DraftModel
from server.engine.speculation.runner import DraftRunner
from server.layers.parameters import Parameter
from server.layers.quantization import quant_method
from server.layers.weights import Weights
from server.models.decoder import Decoder
from server.models.mtp import MtpLayer
from server.models.spec import MTP, ModelSpec


def attach_draft(
    runner: ModelRunner,
    plan: LoadPlan,
    layout: list[Parameter],
    weights: Weights,
    config: RankConfig,
    kv_tokens: int,
) -> DraftModel:
    """`weights` are the served model's. No adapter applies to a draft."""
    device = weights.device
    draft, weights = plan.draft, weights._replace(lora=None)
    assert draft is not None
    spec, dtype = ModelSpec(draft.config, device.group.rank, config.tp_size), draft.dtype
    pool = kv_pool.allocate_pool(spec, dtype, kv_tokens, device)
    model: Decoder
    if draft.is_mtp:
        shape = pool.shape[1], draft.config.hidden_size
        runner.model.outputs = device.zeros(shape, torch_dtype(dtype))
        model = MtpLayer(spec, weights, runner.model.outputs)
    else:
        method, kernels = (
            quant_method(draft.quantization, layout),
            device.kernels(torch_dtype(dtype)),
        )
        own = weights._replace(quantization=method, kernels=kernels, prefix=DRAFT_MODEL)
        model = Decoder(spec, own)
    slots = kv_pool.draft_state_slots(plan, config)
    states = kv_pool.allocate_states(spec, slots, device)
    runner.draft = DraftRunner(model, pool, states, device, runner.table)
    share = _share_of_step(plan, layout)
    return DraftModel(draft.is_mtp, share, plan.config.vocab_size, slots // STATES_PER_SEAT)


def _share_of_step(plan: LoadPlan, layout: list[Parameter]) -> float:
    """The bytes that the draft reads for one token, over those that the served model reads."""
    assert plan.draft is not None
    read = {False: 0.0, True: 0.0}  # by whether it is the draft's
    for parameter in layout:
        is_draft = parameter.name.startswith((DRAFT_MODEL, MTP))
        config = plan.draft.config if is_draft else plan.config
        nbytes: float = parameter.nbytes
        if parameter.kind == "experts" and config.experts:
            nbytes *= config.experts.top_k / config.experts.count
        elif parameter.kind == "embedding" and not config.tied_head:
            continue
        read[is_draft] += nbytes
        if plan.draft.is_mtp and parameter.name.startswith(("embed.", "head.")):
            read[True] += nbytes
    return read[True] / read[False]
