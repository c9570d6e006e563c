"""Texts and chats to token ids and back, within the limits and off the event loop."""

from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.grammar.constraint import Constraint
from server.frontend.lifecycle import ServedModel
from server.frontend.offload import INLINE_SIZE, Workers
from server.frontend.request import Chat, Pair
from server.frontend.text.errors import TextError
from server.frontend.text.rendering import RenderedChat, is_plain, render_chat, render_if_quick

if TYPE_CHECKING:
    from server.frontend.parsers.reply import ReplyFormat

_Text = str | Pair | RenderedChat

_BYTES_PER_TOKEN = 8  # more than any language averages
_PIECE_CHARS = 2**16
_CUT_TOKENS = 8  # more than a cut between two pieces adds to their count


def check_token_ids(param: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise InvalidRequestError(
            param, f"{param} has a token id outside the vocabulary, 0 to {vocab_size - 1}."
        )


class Tokenization:
    """Raises `TextError` for what the tokenizer, the template or a limit refuses."""

    def __init__(self, model: ServedModel, workers: Workers) -> None:
        self._tokenizer = model.tokenizer
        self._context_length = model.context_length
        self._workers = workers

    async def encode_text(self, text: _Text, *, add_special_tokens: bool) -> list[int]:
        """For a text that need not fit the context."""
        most = max(limits.TEXT_TOKENS, self._context_length)
        too_long = f"The text has more than the limit of {most:,} tokens. Split it."
        tokens = await self._encode(text, add_special_tokens, most, too_long)
        if len(tokens) > most:
            raise TextError(too_long)
        return tokens

    async def encode_prompt(self, prompt: _Text, *, will_truncate: bool) -> list[int]:
        """A prompt that is only a little too long is returned, so that the error can count it."""
        if prompt == "":
            return []
        special = not isinstance(prompt, RenderedChat)  # A template writes its own BOS.
        if will_truncate:
            return await self.encode_text(prompt, add_special_tokens=special)
        context = self._context_length
        most = max(context, min(2 * context, limits.TEXT_TOKENS))
        too_long = f"The prompt is far longer than the context length of {context}."
        return await self._encode(prompt, special, most, too_long)

    async def render(self, chat: Chat) -> RenderedChat:
        if is_plain(chat):
            size = sum(len(text) + 16 for message in chat.messages for text in message.values())
            # A variable that is not a switch may be of any size.
            is_small = size <= INLINE_SIZE and all(type(v) is bool for v in chat.variables.values())
            if is_small and (rendered := render_if_quick(self._tokenizer, chat)):
                return rendered
        else:
            size = await self._workers.run(INLINE_SIZE + 1, partial(_size, chat))
        work = partial(render_chat, self._tokenizer, chat)
        return await self._workers.run(size + INLINE_SIZE, work)

    async def plan_reply(
        self, chat: Chat, rendered: RenderedChat, answer: Constraint | None
    ) -> tuple["ReplyFormat | None", Constraint | None]:
        """How to read the reply, unless it is all text, and the constraint that then holds it."""
        options = self._tokenizer.chat_options
        if not chat.offered_tools and options.reasoning_parser is None:
            return None, answer

        def work() -> tuple["ReplyFormat", Constraint | None]:
            from server.frontend.parsers.plan import plan_reply

            return plan_reply(chat, rendered.text, answer, rendered.template, options)

        return await self._workers.run(len(rendered.text) + INLINE_SIZE, work)

    async def decode(self, tokens: list[int], *, skip_special_tokens: bool) -> str:
        def work() -> str:
            if sum(map(len, map(self._tokenizer.token_bytes, tokens))) > limits.DETOKENIZED_BYTES:
                raise TextError(
                    f"The tokens spell more than the limit of {limits.DETOKENIZED_BYTES:,} bytes."
                )
            return self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

        return await self._workers.run(len(tokens), work)

    async def _encode(self, given: _Text, special: bool, most: int, too_long: str) -> list[int]:
        if isinstance(given, RenderedChat):
            text, escaper = given.text, given.escaper
        else:
            text, escaper = given if isinstance(given, str) else "".join(given), None
        encode = escaper.encode if escaper else self._tokenizer.encode
        max_bytes = max(limits.TEXT_BYTES, _BYTES_PER_TOKEN * self._context_length)
        size = len(text) if len(text) > max_bytes or text.isascii() else len(text.encode())
        if size > max_bytes:
            raise TextError(f"The text has more than the limit of {max_bytes:,} bytes.")

        def work() -> list[int]:
            suspect = size > max(INLINE_SIZE, min(_BYTES_PER_TOKEN * most, limits.TEXT_TOKENS))
            if suspect and _has_more_tokens(encode, text, most):
                raise TextError(too_long)
            if isinstance(given, Pair):
                return self._tokenizer.encode(given, add_special_tokens=special)
            return encode(text, add_special_tokens=special)

        return await self._workers.run(size, work)


def _has_more_tokens(encode: Callable[..., list[int]], text: str, most: int) -> bool:
    """Counts piece by piece, which takes little memory and can stop early."""
    count = 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS]
        count += len(encode(piece, add_special_tokens=False)) - _CUT_TOKENS
        if count > most:
            return True
    return False


def _size(chat: Chat) -> int:
    try:
        return len(msgspec.json.encode([chat.messages, chat.tools]))
    except RecursionError:
        raise TextError("The chat is nested too deeply.") from None
