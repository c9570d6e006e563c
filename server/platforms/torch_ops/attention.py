"""Paged attention with torch's SDPA, which gathers each sequence's context at every step.

A layer's cache is [KV slots, key heads then value heads, head_dim], so one write stores both.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from server.core.config import PAGE_SIZE
from server.core.forward_batch import ForwardBatch
from server.core.kernels import Norm, Rope

# These limits keep a step's scratch memory near the size of one context, for any batch.
GATHERED_TOKENS = 16384
MASK_ELEMENTS = 1 << 25


def rms_norm(x: Tensor, norm: Norm[Tensor]) -> Tensor:
    # On the CPU, `torch.rms_norm` runs a dozen operators, and their overhead dominates decode.
    l2 = torch.linalg.vector_norm(x, 2, -1, True, dtype=torch.float32)
    mean_square = torch.addcmul(l2.new_full((), norm.eps), l2, l2, value=1 / x.shape[-1])
    if norm.offset:  # a 16-bit sum would lose most of a small weight
        return (x * mean_square.rsqrt_() * (norm.weight.float() + norm.offset)).to(x.dtype)
    return (x * mean_square.rsqrt_()).to(x.dtype).mul_(norm.weight)


def rope_cos_sin(rope: Rope[Tensor], positions: Tensor) -> tuple[Tensor, Tensor]:
    if positions.ndim == 1:
        angles = positions[:, None] * rope.frequencies
    else:
        assert rope.axes is not None
        angles = positions.index_select(1, rope.axes) * rope.frequencies
    return angles.cos() * rope.scale, angles.sin() * rope.scale


class SdpaAttention:
    def __init__(self, batch: ForwardBatch[Tensor], rope: Rope[Tensor], heads: int) -> None:
        self._heads = heads
        self._slot_mapping = batch.slot_mapping.long()
        cos, sin = rope_cos_sin(rope, batch.positions_for_rope())
        self._cos = torch.cat((cos, cos), 1)[:, None]
        self._sin = torch.cat((-sin, sin), 1)[:, None]
        table = batch.page_table
        self._decode_groups: list[tuple[slice, Tensor, Tensor]] = []
        seq_lens = batch.host_seq_lens or [table.shape[1] * PAGE_SIZE] * len(table)
        for rows in _group_rows(seq_lens[: batch.num_decodes]):
            slots = _context_slots(table[rows], longest := max(seq_lens[rows]))
            mask = torch.arange(longest, device=cos.device) < batch.seq_lens[rows, None]
            # A masked NaN still poisons a sum, so padding reads the sequence's own first KV slot.
            slots = torch.where(mask, slots, slots[:, :1])
            self._decode_groups.append((rows, slots, mask[:, None, None]))
        self._chunks = [
            (slice(start, start + size), _context_slots(table[row : row + 1], seq_len)[0])
            for row, (start, size, seq_len) in enumerate(batch.chunks, batch.num_decodes)
        ]

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        q_norm: Norm[Tensor] | None,
        k_norm: Norm[Tensor] | None,
        window: int = 0,
    ) -> Tensor:
        _, cache_heads, head_dim = cache.shape
        qkv = qkv.view(len(qkv), -1, head_dim)
        qk = qkv[:, : self._heads + cache_heads // 2]
        for part, norm in zip(qk.split(self._heads, 1), (q_norm, k_norm), strict=True):
            if norm is not None:
                part.copy_(rms_norm(part, norm))
        rotary = qk[..., : (rotary_dim := self._cos.shape[2])]
        torch.addcmul(rotary * self._cos, rotary.roll(rotary_dim // 2, 2), self._sin, out=rotary)
        q, kv = qkv.split_with_sizes((self._heads, cache_heads), 1)
        cache.index_copy_(0, self._slot_mapping, kv.to(cache.dtype))
        parts = []
        for rows, slots, mask in self._decode_groups:
            slides = 0 < window < slots.shape[1]
            context = _last_tokens(slots, mask, window) if slides else (slots, mask)
            parts.append(_decode(q[rows], cache, *context))
        for rows, slots in self._chunks:
            parts += _prefill(q[rows], cache, slots, window)
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _context_slots(page_table: Tensor, length: int) -> Tensor:
    """Return the KV slots of each sequence's first `length` tokens."""
    pages = page_table[:, : -(-length // PAGE_SIZE), None]
    return (pages * PAGE_SIZE + torch.arange(PAGE_SIZE, device=pages.device)).flatten(1)[:, :length]


def _group_rows(seq_lens: Sequence[int]) -> Iterator[slice]:
    """Yield runs of rows that fit in `GATHERED_TOKENS` when padded. A longer row runs alone."""
    start = longest = 0
    for row, length in enumerate(seq_lens):
        longest = max(longest, length)
        if row > start and (row + 1 - start) * longest > GATHERED_TOKENS:
            yield slice(start, row)
            start, longest = row, length
    if seq_lens:
        yield slice(start, len(seq_lens))


def _last_tokens(slots: Tensor, mask: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Keep each row's last `window` tokens. A shorter context keeps its padding."""
    first = (mask.sum(3).flatten(1) - window).clamp_(min=0)
    return slots.gather(1, first + torch.arange(window, device=slots.device)), mask[..., :window]


def _decode(q: Tensor, cache: Tensor, slots: Tensor, mask: Tensor) -> Tensor:
    k, v = cache[slots].to(q.dtype).transpose(1, 2).chunk(2, 1)
    grouped = q.unflatten(1, (k.shape[1], -1))
    return scaled_dot_product_attention(grouped, k, v, mask).flatten(1).contiguous()


def _prefill(q: Tensor, cache: Tensor, slots: Tensor, window: int) -> Iterator[Tensor]:
    """Yield the output in slices. `q` is the last tokens of the context in `slots`."""
    window = window if window < len(slots) else 0
    if window:
        slots = slots[-(len(q) + window - 1) :]
    # Use the KV heads as SDPA's batch: with `enable_gqa` and a mask, CUDA stores all the scores.
    kv = cache.index_select(0, slots).to(q.dtype).transpose(0, 1)[:, None]
    q = q.unflatten(1, (len(kv) // 2, -1)).permute(1, 2, 0, 3)
    k, v = kv.expand(-1, q.shape[1], -1, -1).chunk(2)
    stop = len(slots) - q.shape[2]
    rows = max(MASK_ELEMENTS // len(slots), 1) if stop or window else len(slots)
    for queries in q.split(rows, 2):
        start, stop = stop, stop + queries.shape[2]
        mask = None
        # SDPA's causal mask is aligned top-left, which is correct only if nothing is cached.
        if start or window:
            mask = queries.new_full((stop - start, stop), -torch.inf).triu_(start + 1)
            if window:
                mask += torch.full_like(mask, -torch.inf).tril_(start - window)
        out = scaled_dot_product_attention(
            queries, k[:, :, :stop], v[:, :, :stop], mask, is_causal=mask is None
        )
        yield out.permute(2, 0, 1, 3).flatten(1).contiguous()
