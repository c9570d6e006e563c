"""Loads a vocabulary from tokenizer.json, vocab.json and merges.txt, or tokenizer.model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, processors
from tokenizers.models import BPE

from server.errors import LaunchError
from server.files import parse, read_json, read_text, vocabulary_file
from server.frontend.text.configs import (
    ModelKeys,
    TokenizerConfig,
    read_optional,
    read_optional_json,
)
from server.frontend.text.vocabulary.classes import TokenizerClass, choose_class, rebuild
from server.frontend.text.vocabulary.sentencepiece import SentencePieceModel
from server.frontend.text.vocabulary.side_files import SideTokens, read_side_tokens
from server.frontend.text.vocabulary.tokenizer_json import parse_tokenizer

logger = logging.getLogger(__name__)


def load_vocabulary(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Return the folder's vocabulary (or an empty one) and its named tokens, such as eos_token."""
    config, content = read_tokenizer_config(folder)
    model = read_optional(folder / "config.json", ModelKeys)
    kind = choose_class(model.model_type, config.tokenizer_class or model.tokenizer_class)
    if (name := vocabulary_file(lambda name: (folder / name).exists())) is None:
        tokens = read_side_tokens(folder, content, {})
        return Tokenizer(BPE()), _named_texts(tokens)
    read = {"tokenizer.json": _from_json, "vocab.json": _from_merges}.get(name, _from_sentencepiece)
    backend, kind, tokens = read(folder / name, kind, config, content)
    _add_tokens(backend, tokens, folder)
    if kind and kind.resets_special_tokens:
        special = (*tokens.named.values(), *tokens.extra)
        backend.add_tokens([AddedToken(token.content, special=True) for token in special])
    class_adds_bos = kind.adds_bos if kind else None
    if name != "tokenizer.json":  # tokenizer.json has its own post-processor.
        bos = class_adds_bos if config.add_bos_token is None else config.add_bos_token
        _add_bos_eos(backend, _named_texts(tokens), bos=bool(bos), eos=config.add_eos_token)
    elif class_adds_bos is not None:
        _add_bos_eos(backend, _named_texts(tokens), bos=class_adds_bos, eos=False)
    backend.encode_special_tokens = config.split_special_tokens
    return backend, _named_texts(tokens)


def read_tokenizer_config(folder: Path) -> tuple[TokenizerConfig, dict[str, Any]]:
    """Return the keys of tokenizer_config.json that have types, and all of its content."""
    content = read_optional_json(path := folder / "tokenizer_config.json")
    return parse(content, TokenizerConfig, path), content


_ReadResult = tuple[Tokenizer, TokenizerClass | None, SideTokens]


def _from_json(
    path: Path, kind: TokenizerClass | None, config: TokenizerConfig, content: dict[str, Any]
) -> _ReadResult:
    source = read_text(path)
    with _as_launch_error(path):
        saved = parse_tokenizer(source)
    saved.no_truncation()
    saved.no_padding()
    # A class's pipeline would produce nonsense on a vocabulary of the other kind.
    is_byte_level = isinstance(saved.decoder, decoders.ByteLevel) or _has_space_byte(saved)
    if kind and (kind.is_byte_level != is_byte_level or not isinstance(saved.model, BPE)):
        kind = None
    tokens = read_side_tokens(path.parent, content, kind.named_tokens if kind else {})
    if not tokens.is_complete:
        tokens.added.update(saved.get_added_tokens_decoder())
    if kind is None:
        return saved, None, tokens
    backend = rebuild(saved.model, kind, config)
    if saved.post_processor:
        backend.post_processor = saved.post_processor
    return backend, kind, tokens


def _has_space_byte(saved: Tokenizer) -> bool:
    """Detect byte-level BPE, which writes a space as Ġ where SentencePiece writes ▁."""
    return saved.token_to_id("Ġ") is not None and saved.token_to_id("▁") is None


def _from_merges(
    path: Path, kind: TokenizerClass | None, config: TokenizerConfig, content: dict[str, Any]
) -> _ReadResult:
    if kind is None or not kind.is_byte_level:
        raise LaunchError(
            f"No file says how to split a text for {path}. Set tokenizer_class in "
            "tokenizer_config.json to GPT2Tokenizer or Qwen2Tokenizer, or give --tokenizer-path."
        )
    ids, lines = read_json(path), read_text(path.with_name("merges.txt")).split("\n")
    rules = [line for line in lines if line and not line.startswith("#version")]
    merges: list[Any] = [tuple(rule.split(" ")) for rule in rules]
    with _as_launch_error(path):
        model = BPE(ids, merges)
    tokens = read_side_tokens(path.parent, content, kind.named_tokens)
    return rebuild(model, kind, config), kind, tokens


def _from_sentencepiece(
    path: Path, kind: TokenizerClass | None, config: TokenizerConfig, content: dict[str, Any]
) -> _ReadResult:
    model = SentencePieceModel(path)
    kind = None if kind and kind.is_byte_level else kind
    named = kind.named_tokens if kind else model.named_tokens()
    tokens = read_side_tokens(path.parent, content, named, model.symbols(user_defined=bool(kind)))
    if kind:
        return rebuild(model.bpe(), kind, config), kind, tokens
    for id, token in tokens.added.items():  # Match them before normalization.
        state: dict[str, Any] = token.__getstate__() | {"normalized": False}
        tokens.added[id] = AddedToken(**state)
    return model.backend(legacy=config.legacy is not False), None, tokens


@contextmanager
def _as_launch_error(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library raises a bare Exception.
        raise LaunchError(
            f"{path} is not a valid tokenizer: {error}. Download it again, or give another with "
            "--tokenizer-path."
        ) from error


def _add_tokens(backend: Tokenizer, tokens: SideTokens, folder: Path) -> None:
    """Add the missing tokens. Each gets the next free id, whatever id the files give it."""
    present = backend.get_added_tokens_decoder().values()
    exact = set(map(repr, present))
    missing = [token for _, token in sorted(tokens.added.items()) if repr(token) not in exact]
    texts = {token.content for token in (*present, *missing)}
    special = (*tokens.named.values(), *tokens.extra)
    missing += [token for token in special if token.content not in texts]
    named = set(_named_texts(tokens).values())
    for token in missing:
        token.special = token.special or token.content in named
    if missing:
        backend.add_tokens(missing)
    for id, token in tokens.added.items():
        if (actual_id := backend.token_to_id(token.content)) != id:
            message = "The files in %s give %r the id %d, but it gets %s, as under transformers"
            logger.warning(message, folder, token.content, id, actual_id)
            break


def _add_bos_eos(backend: Tokenizer, named: dict[str, str], *, bos: bool, eos: bool) -> None:
    first = ["bos_token"] * (bos and "bos_token" in named)
    last = ["eos_token"] * (eos and "eos_token" in named)
    ends = [(name, backend.token_to_id(named[name])) for name in first + last]
    backend.post_processor = processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, *first, "$B", *last],
        special_tokens=ends,
    )


def _named_texts(tokens: SideTokens) -> dict[str, str]:
    return {name: token.content for name, token in tokens.named.items()}
