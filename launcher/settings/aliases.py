"""vLLM's and SGLang's names for our settings and values. Each works as a flag, variable or key."""

from collections.abc import Mapping
from typing import Any

from launcher.settings.fields import options
from launcher.settings.option import Option, from_text

PREFIX = "LAUNCH_SERVER_"  # of every environment variable
ALIASES = {
    "model_path": ("model",),
    "tokenizer_path": ("tokenizer",),
    "runner": ("task", "convert"),
    "context_length": ("max_model_len",),
    "json_model_override_args": ("hf_overrides",),
    "lora_paths": ("lora_modules",),
    "max_loras_per_batch": ("max_loras",),
    "speculative_algorithm": ("speculative_algo",),
    "speculative_draft_model_path": ("speculative_draft_model",),
    "speculative_num_draft_tokens": ("num_speculative_tokens",),
    "tp_size": ("tp", "tensor_parallel_size"),
    "dist_init_addr": ("nccl_init_addr",),
    "mem_fraction_static": ("mem_fraction",),
    "cuda_graph_max_bs": ("cuda_graph_max_bs_decode", "max_cudagraph_capture_size"),
    "disable_cuda_graph": ("disable_decode_cuda_graph", "enforce_eager"),
    "max_running_requests": ("max_num_seqs", "max_num_seq"),
    "chunked_prefill_size": ("max_num_batched_tokens",),
    "disable_radix_cache": ("enable_prefix_caching",),
    "random_seed": ("seed",),
    "disable_access_log": ("disable_uvicorn_access_log",),
}
OPPOSITES = {"enable_prefix_caching"}  # aliases that are true when their setting is false

# Other servers' words for a value. None means the default, as if the setting were not given.
SYNONYMS: dict[str, Mapping[str, str | None]] = {
    "dtype": {"float": "float32"},
    "runner": {"generate": "auto", "embed": "pooling", "score": "pooling", "classify": "pooling"},
    "load_format": {"runai_streamer": "auto"},
    "tool_call_parser": {"auto": None},
    "context_length": {"-1": None, "auto": None},
}

TOKEN_COUNTS = ("context_length", "max_total_tokens", "chunked_prefill_size")
_UNITS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}  # as in vLLM


def names_of(setting: str) -> tuple[str, ...]:
    """Return the setting's name, followed by its aliases."""
    return (setting, *ALIASES.get(setting, ()))


def spellings() -> dict[str, str]:
    """Map each name and alias to its setting."""
    return {name: setting for setting in options() for name in names_of(setting)}


def read_value(setting: str, spelling: str, option: Option, text: str, where: str) -> Any:
    """Convert the text that was given for a setting, under its name or an alias, to a value."""
    word = SYNONYMS.get(setting, {}).get(text.lower(), text)
    if word is None:
        return None
    if setting == "limit_mm_per_prompt" and "=" in word:  # vLLM's older image=4,video=0
        pairs = (pair.partition("=") for pair in word.split(","))
        word = "{" + ",".join(f'"{kind.strip()}": {count}' for kind, _, count in pairs) + "}"
    value = from_text(_expand_size(word) if setting in TOKEN_COUNTS else word, option, where)
    return not value if spelling in OPPOSITES else value


def _expand_size(text: str) -> str:
    """Expand `4k` to 4000 and `4K` to 4096. Return any other text unchanged."""
    whole, _, decimals = text[:-1].partition(".")
    digits = whole + decimals
    if text[-1:] not in _UNITS or not digits.isdecimal() or len(digits) > 18:
        return text
    count, rest = divmod(int(digits) * _UNITS[text[-1]], 10 ** len(decimals))
    return text if rest else str(count)
