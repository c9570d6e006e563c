"""The caches that layers keep for past tokens. The worker sizes its pools from these specs."""

from typing import NamedTuple


class KVCacheSpec(NamedTuple):
    """A paged cache, with one key and one value for each token and head."""

    kv_heads: int  # on each rank
    head_dim: int


class StateSpec(NamedTuple):
    """A recurrent state of fixed size. Each sequence has one, in a state slot."""

    size: int  # float32 elements on each rank; the kernels choose their layout
