"""Measures the memory that a model takes when it shares a rank with other models.

The sizes do not depend on which others are loaded, so a model's context is the same at each load.
"""

from hashlib import blake2b

from msgspec import msgpack
from msgspec.structs import replace

from launcher.checkpoint.plan import LoadPlan, LoraCapacity
from launcher.ipc.messages import Footprint, RankConfig
from launcher.worker import kv_pool
from launcher.worker.loaded_model import resident_bytes
from launcher.worker.weights.storage import lay_out
from server.core.config import PAGE_SIZE
from server.core.device import Device
from server.engine.runner import request_state_bytes


def measure(
    plan: LoadPlan, config: RankConfig, device: Device, shares: int, lora: LoraCapacity | None
) -> tuple[RankConfig, Footprint]:
    """Return the config that gives the model its share of memory, and its resulting footprint.

    The KV pool gets what the weights leave of the share: at least one context, and no more than
    the model would get alone.
    """
    layout = lay_out(plan, device)
    weights = resident_bytes(plan, layout, config, device, lora)
    tokens = kv_pool.size_pool(plan, config, weights, device)
    context = kv_pool.fit_context(plan, config, tokens)
    sizes = kv_pool.PoolSizes(plan, config)
    capacity = int(kv_pool.budget(config, device).for_pool)
    fixed = weights + kv_pool.working_bytes(plan, config, context)
    fixed += request_state_bytes(config.max_running_requests, context, plan.config.vocab_size)
    if config.max_total_tokens is None and shares > 1:
        share = device.group.all_reduce_min(sizes.tokens_within(capacity // shares - fixed))
        tokens = min(tokens, max(share - share % PAGE_SIZE, context + -context % PAGE_SIZE))
    # A graph holds the config's numbers, such as the norms' epsilon, as well as addresses.
    stored = layout + (lay_out(plan.tower, device) if plan.tower else [])
    forms = sorted((parameter.name, parameter.shape, parameter.dtype) for parameter in stored)
    sized = replace(config, max_total_tokens=tokens, context_length=context)
    facts = plan.config, plan.dtype, plan.quantization, plan.draft, forms, lora, sized
    shape = blake2b(msgpack.encode(facts))
    footprint = Footprint(fixed + sizes.nbytes(tokens), capacity, shape.hexdigest())
    return replace(config, max_total_tokens=tokens), footprint
