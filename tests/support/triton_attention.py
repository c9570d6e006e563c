"""The Triton attention kernels as functions, which Triton's interpreter process can import."""

from server.platforms.cuda.kernels.attention import DecodeAttention, Heads, PrefillAttention


def _heads(q, cache):
    return Heads(q.shape[1], cache.shape[1] // 2, q.shape[2], q.dtype)


def decode_attention(q, cache, *sequences):
    return DecodeAttention(_heads(q, cache), *sequences)(q, cache, q.new_empty(q.shape))


def prefill_attention(q, cache, *sequences):
    return PrefillAttention(_heads(q, cache), *sequences)(q, cache, q.new_empty(q.shape))
