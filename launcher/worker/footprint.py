"""How much of a rank's memory a model takes when it shares the rank with others.

The sizes do not depend on which others are loaded, so a model's context is the same at each load.
"""

from hashlib import blake2b

from msgspec import msgpack
from msgspec.structs import replace

from launcher.checkpoint.plan import LoadPlan, LoraCapacity
from launcher.host import RUNTIME_BYTES
from launcher.ipc.messages import Footprint, RankConfig
from launcher.worker import kv_pool
from launcher.worker.loaded_model import adapter_slot_bytes, lay_out
from launcher.worker.weights.storage import choose_offloaded
from server.core.config import PAGE_SIZE
from server.core.device import Device, KVBudgetRequest
from server.engine.runner import request_state_bytes


def measure(
    plan: LoadPlan, config: RankConfig, device: Device, shares: int, lora: LoraCapacity | None
) -> tuple[RankConfig, Footprint]:
    """The config that gives the model its share, and what it then takes.

    The KV pool gets what the weights leave of the share: at least one context, and no more than
    it would get alone.
    """
    layout = lay_out(plan, device)
    offloaded = choose_offloaded(layout, config.offload_bytes)
    weights = sum(p.nbytes for p in layout if p.name not in offloaded)
    weights += adapter_slot_bytes(plan, lora, device)
    tokens = kv_pool.size_pool(plan, config, weights, device)
    context = kv_pool.fit_context(plan, config, tokens)
    sizes, capacity = kv_pool.PoolSizes(plan, config), _capacity(config, device)
    fixed = weights + request_state_bytes(
        config.max_running_requests, context, plan.config.vocab_size
    )
    fixed += kv_pool._working_bytes(plan, config, context)
    if config.max_total_tokens is None and shares > 1:
        share = device.group.all_reduce_min(sizes.tokens_within(capacity // shares - fixed))
        tokens = min(tokens, max(share - share % PAGE_SIZE, context + -context % PAGE_SIZE))
    # A graph holds the config's numbers, such as the norms' epsilon, as well as addresses.
    forms = sorted((p.name, p.shape, p.dtype) for p in layout)
    facts = plan.config, plan.dtype, plan.quantization, plan.draft, forms, tokens, lora
    shape = blake2b(msgpack.encode(facts))
    footprint = Footprint(fixed + sizes.nbytes(tokens), capacity, shape.hexdigest())
    return replace(config, max_total_tokens=tokens), footprint


def _capacity(config: RankConfig, device: Device) -> int:
    request = KVBudgetRequest(
        weights=0,
        context=0,
        mem_fraction_static=config.mem_fraction_static,
        gpu_memory_utilization=config.gpu_memory_utilization,
        working=0,
        has_explicit_size=True,
        host_free=config.host_memory // config.tp_size,
        host_reserve=RUNTIME_BYTES,
    )
    return int(device.kv_budget(request).for_pool)
