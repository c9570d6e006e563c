"""Loads a checkpoint's tokenizer, with its end tokens, sampling defaults and chat templates."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers

from server.errors import LaunchError
from server.files import parse, read_text, text_model_keys, vocabulary_file
from server.frontend.errors import TextError
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.configs import (
    EndTokens,
    TokenizerConfig,
    read_optional,
    read_optional_json,
    read_sampling_defaults,
)
from server.frontend.text.options import ChatOptions
from server.frontend.text.vocabulary.load import load_vocabulary

if TYPE_CHECKING:
    from server.frontend.text.escaping import Escaper

BUILT_IN_TEMPLATES = Path(__file__).with_name("templates")

# Byte-level BPE writes a printable byte as itself, and the other bytes as U+0100 onwards.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}
_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")  # how SentencePiece writes a raw byte


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    """The text half of a model snapshot. Caches live on it, so none can outlive its version."""

    backend: tokenizers.Tokenizer
    has_vocabulary: bool
    special_ids: frozenset[int]
    end_token_ids: frozenset[int]
    turn_end_ids: frozenset[int]  # additional stop tokens for chats
    sampling_defaults: Mapping[str, float]
    chat_template: ChatTemplate | None
    tool_template: ChatTemplate | None  # a separate template for chats with tools, if any
    chat_options: ChatOptions
    marker_initials: frozenset[str]  # the first characters of all special tokens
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

    @cached_property
    def escaper(self) -> "Escaper":
        """Build the escaper. The first access renders a chat, so make it off the event loop."""
        from server.frontend.text.escaping import Escaper

        template, chat = self.chat_template, _sample_chat("Hi", "end_probe")
        text = template.probe(chat, tools=None) if template else ""
        return Escaper(self.backend, text.partition("end_probe")[0])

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
) -> Tokenizer:
    """Load the tokenizer. `chat_template` is a template's name or the path of a Jinja file.

    If `required` is false, a missing vocabulary gives a tokenizer that accepts only token ids.
    """
    has_vocabulary = bool(vocabulary_file(lambda name: (tokenizer_folder / name).exists()))
    if required and not has_vocabulary:
        raise LaunchError(
            f"{tokenizer_folder} has no tokenizer.json. Set --tokenizer-path to a folder or hub "
            "model that has this model's tokenizer."
        )
    content = read_optional_json(path := tokenizer_folder / "tokenizer_config.json")
    config = parse(content, TokenizerConfig, path)
    backend, special_tokens = load_vocabulary(tokenizer_folder, config, content)
    generation = model_folder / "generation_config.json"
    model_keys = text_model_keys(read_optional_json(path := model_folder / "config.json"))
    model_keys |= text_model_keys(config_overrides or {})
    end_token_ids = {
        *_as_list(parse(model_keys, EndTokens, path).eos_token_id),
        *_as_list(read_optional(generation, EndTokens).eos_token_id),
    }
    if "eos_token" in special_tokens:
        end_token_ids.update(_as_list(backend.token_to_id(special_tokens["eos_token"])))

    template = _choose_template(tokenizer_folder, config, chat_template)
    for_tools = (
        None if chat_template else _choose_template(tokenizer_folder, config, None, "tool_use")
    )
    added = backend.get_added_tokens_decoder()
    special = {token_id: token for token_id, token in added.items() if token.special}
    for_chats = template and ChatTemplate(*template, special_tokens)
    return Tokenizer(
        backend=backend,
        has_vocabulary=has_vocabulary,
        special_ids=frozenset(special),
        end_token_ids=frozenset(end_token_ids),
        turn_end_ids=_find_turn_end(for_chats, added) if for_chats else frozenset(),
        sampling_defaults=read_sampling_defaults(model_folder),
        chat_template=for_chats,
        tool_template=for_tools and ChatTemplate(*for_tools, special_tokens, for_tools=True),
        chat_options=chat_options or ChatOptions(),
        marker_initials=frozenset("<[").union(token.content[:1] for token in special.values()),
    )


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


def _choose_template(
    folder: Path, config: TokenizerConfig, choice: str | None, default: str = "default"
) -> tuple[str, str] | None:
    """Return a template's source and the file that it came from.

    `choice` is tried as one of the tokenizer's templates, as a file, and then as a built-in name.
    """
    origin = str(folder / "tokenizer_config.json")
    if isinstance(config.chat_template, str):
        templates = {"default": (config.chat_template, origin)}
    else:
        templates = {named.name: (named.template, origin) for named in config.chat_template or ()}
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default_file := folder / "chat_template.jinja").exists():
        files["default"] = default_file

    name = choice or default
    if name in files:
        return read_text(files[name]), str(files[name])
    if name in templates or choice is None:
        return templates.get(name)
    if os.path.isfile(choice):
        return read_text(Path(choice)), choice
    built_in = {path.stem: path for path in BUILT_IN_TEMPLATES.glob("*.jinja")}
    if choice in built_in:
        return read_text(built_in[choice]), str(built_in[choice])
    names = ", ".join(sorted({*templates, *files})) or "none"
    raise LaunchError(
        f"--chat-template {choice!r} is neither a file, one of the tokenizer's templates "
        f"({names}), nor a built-in template ({', '.join(sorted(built_in))})."
    )


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
