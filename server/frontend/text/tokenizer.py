"""Loads a checkpoint's tokenizer, with its end tokens, sampling defaults and chat templates."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import tokenizers

from server.errors import LaunchError
from server.files import read_text, vocabulary_file
from server.frontend.errors import TextError
from server.frontend.text import configs
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.generation_defaults import (
    GenerationDefaults,
    read_config_end_tokens,
    read_generation_defaults,
)
from server.frontend.text.options import ChatOptions
from server.frontend.text.vocabulary.load import load_vocabulary, read_tokenizer_config
from server.frontend.text.vocabulary.proxy import ProxyError, TokenizerProxy
from server.frontend.text.vocabulary.tokenizer_json import parse_tokenizer
from server.frontend.thinking import find_tag_pieces

if TYPE_CHECKING:
    from server.frontend.text.escaping import Escaper

BUILT_IN_TEMPLATES = Path(__file__).with_name("templates")

# Byte-level BPE writes a printable byte as itself, and the other bytes as U+0100 onwards.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}
_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")  # how SentencePiece writes a raw byte


class _TemplateText(NamedTuple):
    text: str
    origin: Path  # the file to name in an error


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """A model snapshot's tokenizer and templates. It owns their caches, so none goes stale."""

    backend: tokenizers.Tokenizer  # or a `TokenizerProxy` for it
    has_vocabulary: bool
    special_ids: frozenset[int]
    end_token_ids: frozenset[int]
    turn_end_ids: frozenset[int]  # additional stop tokens for chats
    sampling_defaults: Mapping[str, float]
    chat_template: ChatTemplate | None
    tool_template: ChatTemplate | None  # a separate template for chats with tools, if any
    chat_options: ChatOptions
    marker_initials: frozenset[str]  # the first characters of all special tokens
    # An update whose folder lacks one of these parts takes it from here.
    named_tokens: Mapping[str, str]
    templates: Mapping[str, _TemplateText]  # those in use: "default" and "tool_use"
    generation_end_ids: frozenset[int]
    _token_bytes: dict[int, bytes] = field(default_factory=dict, init=False, repr=False)

    def encode(self, text: str | tuple[str, str], *, add_special_tokens: bool = True) -> list[int]:
        if not self.has_vocabulary:
            raise TextError("This server has no tokenizer. Send token ids, not text.")
        # Only the batch calls release the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool = True) -> str:
        return self.backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token adds to a text: possibly part of a character, or none."""
        if (cached := self._token_bytes.get(token_id)) is None:
            cached = self._token_bytes[token_id] = self._decode_bytes(token_id)
        return cached

    def load_locally(self) -> None:
        """Load the vocabulary in this process, if a child still holds it. This blocks."""
        if isinstance(backend := cast(object, self.backend), TokenizerProxy):
            backend.load_locally()

    @cached_property
    def escaper(self) -> "Escaper":
        """Build the escaper. The first access renders a chat, so make it off the event loop."""
        from server.frontend.text.escaping import Escaper

        template, chat = self.chat_template, _sample_chat("Hi", "end_probe")
        text = template.probe(chat, tools=None) if template else ""
        return Escaper(self.backend, text.partition("end_probe")[0])

    @cached_property
    def think_tag_pieces(self) -> dict[int, str]:
        """Scan the vocabulary for thinking budgets. Make the first access off the event loop."""
        return find_tag_pieces(self)

    def _decode_bytes(self, token_id: int) -> bytes:
        alone = self.backend.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in alone:  # The library cannot return bytes, so decode the piece here.
            piece = self.backend.id_to_token(token_id) or ""
            if fallback := _BYTE_FALLBACK.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if _BYTE_OF.keys() >= set(piece):
                return bytes(_BYTE_OF[char] for char in piece)
        # A SentencePiece decoder strips the space from the first token, so decode it twice.
        twice = self.backend.decode([token_id, token_id], skip_special_tokens=False)
        return twice[len(alone) :].encode()


def load_tokenizer(
    model_folder: Path,
    tokenizer_folder: Path,
    chat_template: str | None,
    *,
    required: bool = True,
    config_overrides: Mapping[str, object] | None = None,
    chat_options: ChatOptions | None = None,
    previous: Tokenizer | None = None,
    generates: bool = True,
    proxy: TokenizerProxy | None = None,
) -> Tokenizer:
    """Load the tokenizer. `chat_template` is a template's name or the path of a Jinja file.

    The vocabulary, the templates and the generation defaults each come from `previous` if the
    folders lack them. If `required` is false, a missing vocabulary gives a tokenizer that accepts
    only token ids. The sampling defaults are read only for a model that `generates` text.
    `proxy` is a child that has begun to load the vocabulary of `tokenizer_folder`.
    """
    has_vocabulary = bool(vocabulary_file(lambda name: (tokenizer_folder / name).exists()))
    if required and not has_vocabulary and previous is None:
        raise LaunchError(
            f"{tokenizer_folder} has no tokenizer.json. Set --tokenizer-path to a folder or hub "
            "model that has this model's tokenizer."
        )
    config, _ = read_tokenizer_config(tokenizer_folder)
    backend, named_tokens = _load_backend(tokenizer_folder, config, proxy)
    if previous and not has_vocabulary:
        backend, has_vocabulary = previous.backend, previous.has_vocabulary
        named_tokens = {**previous.named_tokens, **named_tokens}
    added = backend.get_added_tokens_decoder()
    special = {token_id: token for token_id, token in added.items() if token.special}

    overrides = config_overrides or {}
    end_token_ids = read_config_end_tokens(model_folder, overrides)
    defaults = read_generation_defaults(model_folder, overrides, generates=generates)
    if defaults is None:
        defaults = _inherit_defaults(previous, backend) if previous else GenerationDefaults()
    end_token_ids |= defaults.end_token_ids
    eos_id = backend.token_to_id(named_tokens["eos_token"]) if "eos_token" in named_tokens else None

    templates = _read_templates(tokenizer_folder, config, chat_template, previous)
    for_chats = _compile_template(templates.get("default"), named_tokens, for_tools=False)
    return Tokenizer(
        backend=backend,
        has_vocabulary=has_vocabulary,
        special_ids=frozenset(special),
        end_token_ids=end_token_ids if eos_id is None else end_token_ids | {eos_id},
        turn_end_ids=_find_turn_end(for_chats, added) if for_chats else frozenset(),
        sampling_defaults=defaults.sampling,
        chat_template=for_chats,
        tool_template=_compile_template(templates.get("tool_use"), named_tokens, for_tools=True),
        chat_options=chat_options or ChatOptions(),
        marker_initials=frozenset("<[").union(token.content[:1] for token in special.values()),
        named_tokens=named_tokens,
        templates=templates,
        generation_end_ids=defaults.end_token_ids,
    )


def _load_backend(
    folder: Path, config: configs.TokenizerConfig, proxy: TokenizerProxy | None
) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    if proxy is not None:
        with suppress(ProxyError):  # The load below then says what is wrong.
            named_tokens = proxy.wait_until_loaded(partial(_copy_backend, config))
            return cast(tokenizers.Tokenizer, proxy), named_tokens
    return load_vocabulary(folder)


def _copy_backend(config: configs.TokenizerConfig, source: str) -> tokenizers.Tokenizer:
    backend = parse_tokenizer(source)
    backend.encode_special_tokens = config.split_special_tokens  # The JSON does not have it.
    return backend


def _inherit_defaults(previous: Tokenizer, backend: tokenizers.Tokenizer) -> GenerationDefaults:
    """Keep the previous defaults, and give their end tokens the ids of the new vocabulary."""
    end_token_ids = set()
    for old_id in previous.generation_end_ids:
        text = previous.backend.id_to_token(old_id) if old_id >= 0 else None
        if (new_id := old_id if text is None else backend.token_to_id(text)) is not None:
            end_token_ids.add(new_id)
    return GenerationDefaults(previous.sampling_defaults, frozenset(end_token_ids))


def _find_turn_end(
    template: ChatTemplate, added: Mapping[int, tokenizers.AddedToken]
) -> frozenset[int]:
    """Find the token that follows a reply, which finetunes often omit from their end tokens."""
    text = template.probe(_sample_chat("reply_probe", "Again"), add_generation_prompt=False)
    after = text.partition("reply_probe")[2].lstrip()
    matches = [token_id for token_id, token in added.items() if after.startswith(token.content)]
    return frozenset(sorted(matches, key=lambda token_id: len(added[token_id].content))[-1:])


def _sample_chat(reply: str, follow_up: str) -> list[dict[str, str]]:
    turns = ("user", "Hello"), ("assistant", reply), ("user", follow_up)
    return [{"role": role, "content": content} for role, content in turns]


def _template_sources(folder: Path, config: configs.TokenizerConfig) -> dict[str, str | Path]:
    """Return each of the tokenizer's templates by name, as its text or as its file."""
    sources: dict[str, str | Path]
    if isinstance(config.chat_template, str):
        sources = {"default": config.chat_template}
    else:
        sources = {named.name: named.template for named in config.chat_template or ()}
    sources |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    default_file = folder / "chat_template.jinja"
    return sources | {"default": default_file} if default_file.exists() else sources


def _read_templates(
    folder: Path, config: configs.TokenizerConfig, choice: str | None, previous: Tokenizer | None
) -> dict[str, _TemplateText]:
    """Read the templates to use. `choice` is the value of --chat-template."""
    sources = _template_sources(folder, config)
    if choice:
        built_in = {path.stem: path for path in BUILT_IN_TEMPLATES.glob("*.jinja")}
        user_file = {choice: Path(choice)} if os.path.isfile(choice) else {}
        candidates = {**built_in, **user_file, **sources}  # The last one wins.
        if choice not in candidates and previous is None:
            names = ", ".join(sorted(sources)) or "none"
            raise LaunchError(
                f"--chat-template {choice!r} is neither a file, one of the tokenizer's templates "
                f"({names}), nor a built-in template ({', '.join(sorted(built_in))})."
            )
        sources = {"default": candidates[choice]} if choice in candidates else {}
    templates = dict(previous.templates) if previous and "default" not in sources else {}
    for name in ("default", "tool_use"):
        if isinstance(source := sources.get(name), str):
            templates[name] = _TemplateText(source, folder / "tokenizer_config.json")
        elif source is not None:
            templates[name] = _TemplateText(read_text(source), source)
    return templates


def _compile_template(
    template: _TemplateText | None, tokens: Mapping[str, str], *, for_tools: bool
) -> ChatTemplate | None:
    if template is None:
        return None
    return ChatTemplate(template.text, str(template.origin), tokens, for_tools=for_tools)
