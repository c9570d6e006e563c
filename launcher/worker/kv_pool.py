"""Sizes and allocates the KV pool and the recurrent states. Sizes are computed, not profiled."""

from bisect import bisect_right
from pkgutil import resolve_name

from launcher.checkpoint.plan import LoadPlan
from launcher.host import RUNTIME_BYTES, format_bytes
from launcher.ipc.messages import RankConfig
from server.core.buffer import ITEMSIZE, Buffer
from server.core.config import MAX_IMAGE_TOKENS, PAGE_SIZE
from server.core.device import Device, KVBudget, KVBudgetRequest
from server.engine.batch import RESERVED_PAGES, RESERVED_STATES
from server.engine.runner import request_state_bytes
from server.errors import LaunchError
from server.layers.caches import KVCacheSpec, StateSpec
from server.models.spec import ModelSpec

_ENCODER_BYTES = "server.models.vision:encoder_bytes"
_RESERVED_TOKENS = RESERVED_PAGES * PAGE_SIZE
_STATES_PER_REQUEST = 3  # its running state, and saved states of its prompt and of its reply
_MIN_STATES, _SPARE_STATES = 16, 32
_MAX_DRAFT_STATES = 64  # a recurrent draft model takes two for each sequence that it drafts for


class PoolSizes:
    """The sizes of a rank's caches, as functions of the number of tokens in the KV pool.

    Recurrent states get as much memory as the KV pool, within bounds set by --max-running-requests.
    """

    def __init__(self, plan: LoadPlan, config: RankConfig) -> None:
        self.per_token, self._draft_tokens = plan.kv_bytes_per_token(), config.draft_tokens
        self._draft_bytes = 0
        if plan.draft and (slots := draft_state_slots(plan, config)):
            spec = ModelSpec(plan.draft.config, 0, config.tp_size)
            self._draft_bytes = (slots + RESERVED_STATES) * spec.state_bytes()
        self._per_state, self._requests = plan.spec().state_bytes(), config.max_running_requests

    def state_slots(self, tokens: int) -> int:
        if not self._per_state:
            return 0
        needed = _STATES_PER_REQUEST * self._requests
        slots = tokens * self.per_token // self._per_state
        least, most = min(needed, _MIN_STATES), needed + _SPARE_STATES
        return max(least, min(slots, most)) + self._draft_tokens

    def state_bytes(self, tokens: int) -> int:
        return (self.state_slots(tokens) + RESERVED_STATES) * self._per_state + self._draft_bytes

    def nbytes(self, tokens: int) -> int:
        return (tokens + _RESERVED_TOKENS) * self.per_token + self.state_bytes(tokens)

    def tokens_within(self, budget: int) -> int:
        return bisect_right(range(1, budget // self.per_token), budget, key=self.nbytes)


def draft_state_slots(plan: LoadPlan, config: RankConfig) -> int:
    is_recurrent = plan.draft is not None and plan.draft.config.delta_net is not None
    return min(2 * config.max_running_requests, _MAX_DRAFT_STATES) if is_recurrent else 0


def budget(
    config: RankConfig,
    device: Device,
    weights: int = 0,
    working: int = 0,
    context: int | None = None,
) -> KVBudget:
    """Ask the device what is left for a KV pool. Without `context`, no default limit applies."""
    request = KVBudgetRequest(
        weights=weights,
        context=context or 0,
        mem_fraction_static=config.mem_fraction_static,
        gpu_memory_utilization=config.gpu_memory_utilization,
        working=working,
        has_explicit_size=context is None or config.max_total_tokens is not None,
        host_free=config.host_memory // config.local_size,
        host_reserve=RUNTIME_BYTES,
    )
    return device.kv_budget(request)


def size_pool(
    plan: LoadPlan, config: RankConfig, weight_bytes: int, device: Device, across_ranks: bool = True
) -> int:
    """Choose the number of tokens in the KV pool. Call this before allocating the weights.

    With `across_ranks`, a collective gives every rank the size that fits on all of them.
    """
    wanted, requests = config.max_total_tokens, config.max_running_requests
    context = config.context_length or plan.config.max_positions
    state = request_state_bytes(requests, min(context, wanted or context), plan.config.vocab_size)
    sizes = PoolSizes(plan, config)

    def budget_for(tokens: int) -> KVBudget:
        """A pool that is smaller than the context also shortens the longest unchunked prompt."""
        working = working_bytes(plan, config, min(context, tokens))
        return budget(config, device, weight_bytes + state, working, sizes.nbytes(context))

    free, most, remedy = budget_for(0)
    candidates = range(1, sizes.tokens_within(int(most)) + 1)
    fits = bisect_right(candidates, 0.0, key=lambda n: sizes.nbytes(n) - budget_for(n).for_pool)
    if across_ranks:
        fits = device.group.all_reduce_min(fits)
    tokens = (wanted or fits) // PAGE_SIZE * PAGE_SIZE
    if not PAGE_SIZE <= tokens <= fits:
        pool = f"--max-total-tokens {wanted}" if wanted else "a KV pool"
        state += sizes.state_bytes(max(tokens, 0))
        raise LaunchError(
            f"Too little memory: each rank has {format_bytes(free)} free, the weights take "
            f"{format_bytes(weight_bytes)}, and --max-running-requests {requests} takes "
            f"{format_bytes(state)}. That leaves no room for {pool} "
            f"({format_bytes(sizes.per_token)} a token). {remedy}"
        )
    return tokens


def working_bytes(plan: LoadPlan, config: RankConfig, context: int) -> int:
    """Estimate generously one step's activations, the sampler's copies of logits, and images."""
    model, tokens = plan.config, config.chunked_prefill_size + config.max_running_requests
    if config.disable_chunked_prefill:
        tokens += context
    width = 8 * model.hidden_size + 4 * model.intermediate_size // config.tp_size
    if experts := model.experts:
        inner = experts.top_k * experts.width + experts.shared_width
        width += 3 * experts.top_k * model.hidden_size + 4 * inner // config.tp_size
    if net := model.delta_net:  # its projections, and their float32 copies
        width += 6 * net.channels // config.tp_size
    activations = tokens * width * ITEMSIZE[plan.dtype]
    logits_rows = config.max_running_requests + config.draft_tokens
    return activations + logits_rows * model.vocab_size * 8 * 4 + _image_bytes(plan, context)


def _image_bytes(plan: LoadPlan, context: int) -> int:
    """Bound the memory of encoded images. Together they have no more tokens than the largest."""
    if plan.config.vision is None:
        return 0
    nbytes: int = resolve_name(_ENCODER_BYTES)(
        plan.config, min(MAX_IMAGE_TOKENS, context), plan.dtype
    )
    return nbytes


def fit_context(plan: LoadPlan, config: RankConfig, kv_tokens: int) -> int:
    if config.context_length is None:
        return min(plan.config.max_positions, kv_tokens)
    if config.context_length > kv_tokens:
        flag = "gpu-memory-utilization" if config.gpu_memory_utilization else "mem-fraction-static"
        raise LaunchError(
            f"--context-length {config.context_length} does not fit the KV pool of {kv_tokens} "
            f"tokens. Lower it, or raise --max-total-tokens or --{flag}."
        )
    return config.context_length


def allocate_pool(spec: ModelSpec, dtype: str, kv_tokens: int, device: Device) -> Buffer:
    caches = [cache for cache in spec.caches() if isinstance(cache, KVCacheSpec)]
    ((kv_heads, head_dim),) = set(caches)
    shape = (len(caches), kv_tokens + _RESERVED_TOKENS, 2 * kv_heads, head_dim)
    return device.zeros(shape, dtype)


def allocate_states(spec: ModelSpec, slots: int, device: Device) -> dict[int, Buffer]:
    """Allocate the state slots of each recurrent layer, by the layer's index."""
    return {
        layer: device.zeros((slots + RESERVED_STATES, cache.size), "float32")
        for layer, cache in enumerate(spec.caches())
        if isinstance(cache, StateSpec)
    }
