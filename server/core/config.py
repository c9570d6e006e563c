"""A model's architecture, independent of any checkpoint format. This does not import torch."""

from typing import Literal

from msgspec import Struct

DType = Literal["bfloat16", "float16", "float32"]
Pooling = Literal["lasttoken", "mean"]  # sentence-transformers' names

PAGE_SIZE = 16  # tokens in a KV page
MAX_IMAGE_TOKENS = 16384  # Qwen's preprocessor configs allow no more


class RopeConfig(Struct, frozen=True, kw_only=True):
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    theta: float = 10000.0
    factor: float = 1.0
    original_max_positions: int = 0  # llama3 and yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn
    attention_factor: float = 1.0  # scales cos and sin; only yarn sets it
    fraction: float = 1.0  # the share of each head's dimensions, from the first, that rotate
    # Multimodal RoPE: how many pairs follow an image token's time, row and column. They alternate.
    sections: tuple[int, ...] = ()


class ExpertsConfig(Struct, frozen=True, kw_only=True):
    count: int
    top_k: int  # the experts that each token uses
    width: int  # each expert's intermediate size
    shared_width: int = 0  # the intermediate size of the shared expert, which every token uses
    normalizes: bool = False  # the chosen experts' weights are scaled to sum to 1
    layers: tuple[int, ...] = ()  # the others have a dense MLP


class DeltaNetConfig(Struct, frozen=True, kw_only=True):
    key_heads: int  # each serves an equal number of consecutive value heads
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the convolution's kernel size
    # If true, the projections put each key head's q, k, v and z together, and likewise its b and
    # a. Otherwise they have every q, then every k, and so on.
    grouped: bool = False
    layers: tuple[int, ...] = ()  # the others have attention

    @property
    def channels(self) -> int:
        """The convolution's channels: every q, then every k, then every v."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class VisionConfig(Struct, frozen=True, kw_only=True):
    """The vision tower that Qwen3-VL and Qwen3.5 share. Every rank holds all of it."""

    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    patch_size: int  # in pixels
    temporal_patch_size: int  # an image is repeated to make this many frames
    merge_size: int  # a token is made from a square of patches with this side
    num_positions: int  # in the square grid of learned position embeddings
    rope_theta: float = 10000.0
    # The outputs of these blocks are also added to those of the decoder's first layers.
    deepstack_blocks: tuple[int, ...] = ()
    image_token_id: int

    @property
    def token_pixels(self) -> int:
        """The side of the square of pixels that one token stands for."""
        return self.patch_size * self.merge_size


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Sizes of the whole model, before tensor parallelism divides them."""

    model_type: str  # the name of a module in `families`
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    rms_norm_eps: float
    rope: RopeConfig
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    norm_offset: float = 0.0  # added to each RMS norm's weight
    tied_head: bool = False
    experts: ExpertsConfig | None = None
    delta_net: DeltaNetConfig | None = None
    vision: VisionConfig | None = None  # None if the model takes only text
    # Each layer's sliding window, including the query's own token, or 0. Empty if no layer has one.
    windows: tuple[int, ...] = ()
    # What follows the last norm: logits for each token, a classifier's one score, or nothing.
    head: Literal["tokens", "score", "none"] = "tokens"

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope.fraction)

    @property
    def flops_per_token(self) -> int:
        """A rough count for a prompt token's matmuls. A recurrent layer counts as attention."""
        width, experts = self.intermediate_size, self.experts
        if experts:
            width = experts.top_k * experts.width + experts.shared_width
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return 2 * self.num_layers * self.hidden_size * (3 * width + attention)

    def local_heads(self, tp_size: int) -> tuple[int, int]:
        """Return each rank's query and KV heads. KV heads are replicated if there are too few."""
        return self.num_heads // tp_size, max(1, self.num_kv_heads // tp_size)


class PoolingTask(Struct, frozen=True, kw_only=True):
    """How to use an embedding model or a reranker, from its checkpoint. Only the front reads it."""

    kind: Literal["embed", "rerank"]
    pooling: Pooling = "lasttoken"
    normalize: bool = True
    dimensions: int | None = None  # a vector is truncated to this size after it is normalized
    prompts: dict[str, str] = {}  # instructions, by name
    default_prompt: str = ""
    uses_chat_template: bool = False
    add_generation_prompt: bool = False
    # A causal reranker's tokens for yes and no, as ids or as the vocabulary spells them.
    answers: tuple[int | str | None, int | str | None] | None = None
    follows_vllm: bool = False  # a reranker from classifier_from_token has vLLM's prompt and reply
    pad_token_id: int | None = None  # a classifier scores the last token that is not this


def shard(size: int, rank: int, tp_size: int) -> tuple[int, int]:
    """Return a rank's range of the vocabulary or the MLP's width. The last may be shorter."""
    width = -(-size // tp_size)
    return min(rank * width, size), min((rank + 1) * width, size)
