"""Mirrors transformers' tokenizer classes, which keep only the saved vocabulary and merges."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from server.frontend.text.configs import TokenizerConfig

_END = "<|endoftext|>"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTER+|\p{N}"
    r"| ?[^\s\p{L}MARK\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    is_byte_level: bool
    named_tokens: Mapping[str, str]  # defaults for the names that the files omit
    set_pipeline: Callable[[Tokenizer, TokenizerConfig], None]
    resets_special_tokens: bool = False  # match them exactly, whatever flags the files give
    adds_bos: bool | None = None  # if set, overrides the post-processor in tokenizer.json


def _llama(backend: Tokenizer, config: TokenizerConfig) -> None:
    prefix = config.add_prefix_space is not False
    # `legacy` puts a space after each added token too, and not only at the start.
    scheme = "never" if not prefix else "always" if config.legacy else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = sentencepiece_decoder(has_prefix=prefix)


def _code_llama(backend: Tokenizer, config: TokenizerConfig) -> None:
    _llama(backend, structs.replace(config, legacy=False))
    backend.decoder = sentencepiece_decoder(has_prefix=True)


def _gpt2(backend: Tokenizer, config: TokenizerConfig) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(bool(config.add_prefix_space))
    backend.decoder = decoders.ByteLevel()


def _gpt_neox(backend: Tokenizer, config: TokenizerConfig) -> None:
    _gpt2(backend, config)
    backend.normalizer = normalizers.NFC()


def _qwen(letter: str, mark: str, backend: Tokenizer, config: TokenizerConfig) -> None:
    words = Regex(_QWEN_WORDS.replace("LETTER", letter).replace("MARK", mark))
    to_bytes = pre_tokenizers.ByteLevel(bool(config.add_prefix_space), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(words, "isolated"), to_bytes]
    )
    backend.decoder = decoders.ByteLevel()


_QWEN_TOKENS = {"eos_token": _END, "unk_token": _END, "pad_token": _END}
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
_GPT2_TOKENS = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
_CLASSES = {
    "LlamaTokenizer": TokenizerClass(False, _LLAMA_TOKENS, _llama),
    "CodeLlamaTokenizer": TokenizerClass(
        False, _LLAMA_TOKENS | _INFILLING_TOKENS, _code_llama, adds_bos=True
    ),
    "GPT2Tokenizer": TokenizerClass(True, _GPT2_TOKENS, _gpt2),
    "GPTNeoXTokenizer": TokenizerClass(
        True, _GPT2_TOKENS | {"pad_token": "<|padding|>"}, _gpt_neox, adds_bos=False
    ),
    "Qwen2Tokenizer": TokenizerClass(True, _QWEN_TOKENS, partial(_qwen, r"\p{L}", ""), True),
    "Qwen3_5Tokenizer": TokenizerClass(
        True, _QWEN_TOKENS, partial(_qwen, r"[\p{L}\p{M}]", r"\p{M}")
    ),
}
# For these model types transformers ignores the class that the files name.
_FORCED = {
    "mistral": "",
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen3_5_moe": "Qwen3_5Tokenizer",
    "qwen3_5_moe_text": "Qwen3_5Tokenizer",
}


def choose_class(model_type: str, declared: str | None) -> TokenizerClass | None:
    """Return the class that transformers would use, or None to use the files unchanged."""
    qwen_class = "Qwen3_5Tokenizer" if model_type.startswith("qwen3_5") else "Qwen2Tokenizer"
    default = qwen_class if model_type.startswith("qwen") else ""
    name = _FORCED.get(model_type, declared or default)
    return _CLASSES.get(name.removesuffix("Fast"))


def rebuild(model: Any, kind: TokenizerClass, config: TokenizerConfig) -> Tokenizer:
    """Build a tokenizer of class `kind` that shares the BPE `model`, the only slow part to load."""
    model.dropout = model.unk_token = None
    model.ignore_merges = False
    model.byte_fallback = model.fuse_unk = not kind.is_byte_level
    backend = Tokenizer(model)
    kind.set_pipeline(backend, config)
    return backend


def sentencepiece_decoder(*, has_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)
