"""Paged attention through torch's SDPA. It gathers each history at every step.

A layer's cache is [slots, key heads then value heads, head size], so that one write stores both.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from server.core.config import PAGE_SIZE
from server.core.forward_batch import ForwardBatch
from server.core.kernels import Norm
from server.layers.rope import Rope

# These keep a step's scratch memory near that of one history, whatever the batch.
GATHERED_TOKENS = 16384
MASK_ELEMENTS = 1 << 25


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    # On the CPU `torch.rms_norm` is a dozen operators, and decode pays by the operator.
    length = torch.linalg.vector_norm(x, 2, -1, True, dtype=torch.float32)
    mean_square = torch.addcmul(
        length.new_full((), norm.eps), length, length, value=1 / x.shape[-1]
    )
    if norm.offset:  # a 16-bit sum would lose most of a small weight
        return (x * mean_square.rsqrt_() * (norm.weight.float() + norm.offset)).to(x.dtype)
    return (x * mean_square.rsqrt_()).to(x.dtype).mul_(norm.weight)


class SdpaAttention:
    def __init__(self, batch: ForwardBatch, rope: Rope, heads: int) -> None:
        self._heads = heads
        self._slots = batch.slot_mapping.long()
        cos, sin = rope.cos_sin(batch.positions)
        self._cos = torch.cat((cos, cos), 1)[:, None]
        self._sin = torch.cat((-sin, sin), 1)[:, None]
        table, offsets = batch.page_table, torch.arange(PAGE_SIZE, device=cos.device)

        def history(rows: slice, length: int) -> Tensor:
            pages = table[rows, : -(-length // PAGE_SIZE), None]
            return (pages * PAGE_SIZE + offsets).flatten(1)[:, :length]

        self._groups: list[tuple[slice, Tensor, Tensor]] = []
        lengths = batch.host_seq_lens or [table.shape[1] * PAGE_SIZE] * len(table)
        for rows in _group_rows(lengths[: batch.num_decodes]):
            slots = history(rows, longest := max(lengths[rows]))
            seen = torch.arange(longest, device=cos.device) < batch.seq_lens[rows, None]
            # A masked NaN still poisons a sum, so padding reads the sequence's own first slot.
            self._groups.append((rows, torch.where(seen, slots, slots[:, :1]), seen[:, None, None]))
        self._chunks = [
            (slice(start, start + size), history(slice(row, row + 1), length)[0])
            for row, (start, size, length) in enumerate(batch.chunks, batch.num_decodes)
        ]

    def __call__(
        self, qkv: Tensor, cache: Tensor, q_norm: Norm | None, k_norm: Norm | None, window: int = 0
    ) -> Tensor:
        _, both_heads, head_dim = cache.shape
        qkv = qkv.view(len(qkv), -1, head_dim)
        qk = qkv[:, : self._heads + both_heads // 2]
        for part, norm in zip(qk.split(self._heads, 1), (q_norm, k_norm), strict=True):
            if norm is not None:
                part.copy_(rms_norm(part, norm))
        turned = qk[..., : (rotary_dim := self._cos.shape[2])]
        torch.addcmul(turned * self._cos, turned.roll(rotary_dim // 2, 2), self._sin, out=turned)
        q, kv = qkv.split_with_sizes((self._heads, both_heads), 1)
        cache.index_copy_(0, self._slots, kv.to(cache.dtype))
        parts = []
        for rows, slots, seen in self._groups:
            history = (
                _last_tokens(slots, seen, window) if 0 < window < slots.shape[1] else (slots, seen)
            )
            parts.append(_decode(q[rows], cache, *history))
        for rows, slots in self._chunks:
            parts += _prefill(q[rows], cache, slots, window)
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _group_rows(lengths: Sequence[int]) -> Iterator[slice]:
    """Runs of rows that fit `GATHERED_TOKENS` when padded to their longest, or else single rows."""
    start = longest = 0
    for row, length in enumerate(lengths):
        longest = max(longest, length)
        if row > start and (row + 1 - start) * longest > GATHERED_TOKENS:
            yield slice(start, row)
            start, longest = row, length
    if lengths:
        yield slice(start, len(lengths))


def _last_tokens(slots: Tensor, seen: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Each row's window of its history. A shorter history keeps its padding."""
    first = (seen.sum(3).flatten(1) - window).clamp_(min=0)
    return slots.gather(1, first + torch.arange(window, device=slots.device)), seen[..., :window]


def _decode(q: Tensor, cache: Tensor, slots: Tensor, seen: Tensor) -> Tensor:
    k, v = cache[slots].to(q.dtype).transpose(1, 2).chunk(2, 1)
    grouped = q.unflatten(1, (k.shape[1], -1))
    return scaled_dot_product_attention(grouped, k, v, seen).flatten(1).contiguous()


def _prefill(q: Tensor, cache: Tensor, slots: Tensor, window: int) -> Iterator[Tensor]:
    """The output in pieces. `q` has the last tokens of the history that `slots` holds."""
    window = window if window < len(slots) else 0
    if window:
        slots = slots[-(len(q) + window - 1) :]
    # KV heads are SDPA's batch. With `enable_gqa` and a mask, CUDA would keep every score at once.
    kv = cache.index_select(0, slots).to(q.dtype).transpose(0, 1)[:, None]
    q = q.unflatten(1, (len(kv) // 2, -1)).permute(1, 2, 0, 3)
    k, v = kv.expand(-1, q.shape[1], -1, -1).chunk(2)
    stop = len(slots) - q.shape[2]
    rows = max(MASK_ELEMENTS // len(slots), 1) if stop or window else len(slots)
    for piece in q.split(rows, 2):
        start, stop = stop, stop + piece.shape[2]
        mask = None
        # SDPA's own causal mask aligns top-left, which is right only with nothing cached.
        if start or window:
            mask = piece.new_full((stop - start, stop), -torch.inf).triu_(start + 1)
            if window:
                mask += torch.full_like(mask, -torch.inf).tril_(start - window)
        out = scaled_dot_product_attention(
            piece, k[:, :, :stop], v[:, :, :stop], mask, is_causal=mask is None
        )
        yield out.permute(2, 0, 1, 3).flatten(1).contiguous()
