import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.triton_attention import decode_attention, prefill_attention

PAGE_SIZE = 16
# Query heads, KV heads and head size: a plain one, no powers of two, and more than a tile of heads.
SHAPES = [(2, 2, 128), (6, 2, 6), (18, 1, 80), (2, 1, 256)]


class Batch:
    """Sequences on shuffled pages. Whatever they do not use is NaN, or a page that is not there."""

    def __init__(self, target, lengths, query_lens, shape=(2, 1, 16), window=0):
        (heads, kv_heads, head_dim), self.window = shape, window
        self.target, self.lengths, self.query_lens = target, lengths, query_lens
        self.starts = [0, *itertools.accumulate(query_lens)]
        self.q = target.randn(self.starts[-1], heads + 2 * kv_heads, head_dim)[:, :heads]

        counts = [math.ceil(length / PAGE_SIZE) for length in lengths]
        pages = (1 + torch.randperm(sum(counts), generator=target.generator)).split(counts)
        self.cache = self.q.new_full(
            ((1 + sum(counts)) * PAGE_SIZE, 2 * kv_heads, head_dim), math.nan
        )
        self.table = target.int32(torch.full((len(lengths), max(counts) + 3), 2**30))[:, :-1]
        self.slots = []
        for row, own, length in zip(self.table, pages, lengths, strict=True):
            row[: len(own)] = own
            self.slots.append((own[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).ravel()[:length])
            self.cache[self.slots[-1]] = target.randn(length, 2 * kv_heads, head_dim)

    def decode(self):
        lengths = self.target.int32(self.lengths)
        arguments = self.q, self.cache, self.table, lengths, self.window
        return self.target.run(decode_attention, *arguments)

    def prefill(self):
        lengths, starts = self.target.int32(self.lengths), self.target.int32(self.starts)
        arguments = (
            self.q,
            self.cache,
            self.table,
            lengths,
            self.window,
            starts,
            max(self.query_lens),
        )
        return self.target.run(prefill_attention, *arguments, self.target.capability)

    def sdpa(self):
        outputs = []
        for q, slots in zip(self.q.cpu().double().split(self.query_lens), self.slots, strict=True):
            k, v = self.cache[slots].cpu().double().transpose(0, 1).chunk(2)
            mask = torch.ones(len(q), len(slots), dtype=torch.bool).tril(len(slots) - len(q))
            mask = mask.triu(len(slots) - len(q) + 1 - (self.window or len(slots)))
            out = F.scaled_dot_product_attention(q.transpose(0, 1), k, v, mask, enable_gqa=True)
            outputs.append(out.transpose(0, 1))
        return torch.cat(outputs)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decode_matches_sdpa(target, shape):
    batch = Batch(target, [1, 64, 70], [1, 1, 1], shape)
    target.assert_close(batch.decode(), batch.sdpa())


def test_decode_of_a_context_with_more_tiles_than_splits(target):
    batch = Batch(target, [4200], [1], shape=(1, 1, 16))
    target.assert_close(batch.decode(), batch.sdpa())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_prefill_matches_sdpa_with_and_without_cached_tokens(target, shape):
    batch = Batch(target, [1, 9, 70, 33], [1, 9, 10, 1], shape)
    target.assert_close(batch.prefill(), batch.sdpa())


def test_prefill_of_a_chunk_whose_tiles_end_inside_a_group_of_heads(target):
    batch = Batch(target, [112], [90], shape=(3, 1, 16))
    target.assert_close(batch.prefill(), batch.sdpa())


@pytest.mark.parametrize("window", [1, 70])
def test_a_window(target, window):
    batch = Batch(target, [3, 71, 200], [1, 1, 1], (1, 1, 16), window)
    target.assert_close(batch.decode(), batch.sdpa())
    batch = Batch(target, [3, 190], [3, 90], (1, 1, 16), window)
    target.assert_close(batch.prefill(), batch.sdpa())


@pytest.mark.parametrize("attend", [Batch.decode, Batch.prefill])
def test_scores_far_apart_do_not_overflow(target, attend):
    batch = Batch(target, [130], [1])
    batch.q.fill_(8)
    batch.cache[batch.slots[0], 0] = -8
    batch.cache[batch.slots[0][70], 0] = 8
    target.assert_close(attend(batch), batch.sdpa())


@pytest.mark.parametrize("attend", [Batch.decode, Batch.prefill])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_input_reaches_its_own_sequence_and_no_other(target, attend, value):
    batch = Batch(target, [3, 66, 3, 3], [1, 1, 1, 1], shape=(1, 1, 16))
    batch.q[0, 0, 5] = value
    batch.cache[batch.slots[1][65], 0, 5] = value
    batch.cache[batch.slots[2][1], 1, 5] = value
    assert attend(batch).isfinite().flatten(1).all(1).tolist() == [False, False, False, True]
