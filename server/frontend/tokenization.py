"""Converts texts and chats to token ids and back, within the limits and off the event loop."""

import asyncio
import pkgutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec

from server.core.protocol import PromptImage, ThinkingBudget
from server.frontend import limits, thinking
from server.frontend.errors import InvalidRequestError, TextError, overflow_message
from server.frontend.grammar.constraint import Constraint
from server.frontend.lifecycle import ServedModel
from server.frontend.offload import INLINE_SIZE, TextThreads
from server.frontend.request import Chat, ImageSource, Pair
from server.frontend.text.options import ImageOptions, has_think_tags
from server.frontend.text.rendering import RenderedChat, render_chat, render_if_quick

if TYPE_CHECKING:
    from server.frontend.images.loader import ImageLoader, PlacedImage, RequestImages
    from server.frontend.parsers.plan import ReplyPlan

_Text = str | Pair | RenderedChat

_BYTES_PER_TOKEN = 8  # more than the average of any language
_IMAGE_LOADER = "server.frontend.images.loader:ImageLoader"
_PIECE_CHARS = 2**16
_TOKENS_PER_CUT = 8  # an upper bound on the tokens that cutting a text in two can add


class _TooManyBytesError(TextError):
    """A text is too large to be tokenized at all."""


def check_token_ids(param: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise InvalidRequestError(
            param, f"{param} has a token id outside the vocabulary, 0 to {vocab_size - 1}."
        )


@contextmanager
def attribute_errors(param: str | None, index: int | None = None) -> Iterator[None]:
    """Report a `TextError` as an error in `param`, and name the batch item if `index` is set."""
    try:
        yield
    except (TextError, InvalidRequestError) as error:
        location = "" if index is None else f"{param}[{index}]: "
        culprit = error.param if isinstance(error, InvalidRequestError) else param
        raise InvalidRequestError(culprit, f"{location}{error}") from None


class ImageSupport:
    """Holds the server's image loader, which is imported when the first image arrives."""

    def __init__(self, options: ImageOptions) -> None:
        self.options = options
        self._loader: ImageLoader | None = None

    async def loader(self) -> "ImageLoader":
        if self._loader is None:
            loader_class = await asyncio.to_thread(pkgutil.resolve_name, _IMAGE_LOADER)
            # Another request may have made the loader during the import.
            self._loader = self._loader or loader_class(self.options)
        return self._loader


class AsyncTokenizer:
    """The tokenizer, chat template and image processor of one model snapshot, for one request.

    `tokenize`, `tokenize_chat` and `detokenize` serve routes, and raise `InvalidRequestError`.
    The other methods raise `TextError`, since only their caller knows the parameter at fault.
    """

    def __init__(self, model: ServedModel, threads: TextThreads, images: ImageSupport) -> None:
        self.context_length = model.context_length
        self._tokenizer = model.tokenizer
        self._vocab_size = model.vocab_size
        self._threads = threads
        self._model = model
        self._image_support = images
        self._images: RequestImages | None = None
        self._max_bytes = max(limits.TEXT_BYTES, _BYTES_PER_TOKEN * model.context_length)

    async def tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        with attribute_errors("prompt"):
            self._require_vocabulary()
            return await self.encode_text(text, add_special_tokens=add_special_tokens)

    async def tokenize_chat(self, chat: Chat) -> list[int]:
        """Return the prompt that generation would use for the chat, even if it is too long."""
        with attribute_errors("messages"):
            self._require_vocabulary()
            rendered = await self.render(chat)
            token_ids = await self.encode_text(rendered, add_special_tokens=False)
            return (await self.expand_images(token_ids, rendered.images))[0]

    async def detokenize(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        with attribute_errors("tokens"):
            self._require_vocabulary()
            check_token_ids("tokens", token_ids, self._vocab_size)
            return await self.decode(token_ids, skip_special_tokens=skip_special_tokens)

    async def encode_text(self, text: _Text, *, add_special_tokens: bool) -> list[int]:
        """Encode a text that does not have to fit the context."""
        max_tokens = max(limits.TEXT_TOKENS, self.context_length)
        token_ids = await self._encode(text, add_special_tokens, max_tokens)
        if token_ids is None or len(token_ids) > max_tokens:
            raise TextError(f"The text has more than the limit of {max_tokens:,} tokens. Split it.")
        return token_ids

    async def encode_prompt(self, prompt: _Text, *, will_truncate: bool) -> list[int]:
        """Encode a prompt, even one that is a little too long, so the error can give its size."""
        if prompt == "":
            return []
        add_special_tokens = not isinstance(prompt, RenderedChat)  # A template writes its own BOS.
        if will_truncate:
            return await self.encode_text(prompt, add_special_tokens=add_special_tokens)
        context = self.context_length
        max_tokens = max(context, min(2 * context, limits.TEXT_TOKENS))
        try:
            token_ids = await self._encode(prompt, add_special_tokens, max_tokens)
        except _TooManyBytesError as error:
            excess = f"it has more than the limit of {self._max_bytes:,} bytes"
            raise TextError(overflow_message(context, excess)) from error
        if token_ids is None:
            raise TextError(overflow_message(context, f"it has more than {max_tokens} tokens"))
        return token_ids

    async def count_tokens(self, chat: Chat) -> int:
        rendered = await self.render(chat)
        token_ids = await self.encode_prompt(rendered, will_truncate=True)
        if self._images is None or not rendered.images:
            return len(token_ids)
        return (await self._images.place(token_ids, rendered.images))[1]

    async def expand_images(
        self, token_ids: list[int], sources: Sequence[ImageSource | None]
    ) -> tuple[list[int], list["PlacedImage"]]:
        """Give each image all of its tokens. This reads only the files' headers."""
        if not any(sources):
            return token_ids, []
        images = await self._begin_images(sum(source is not None for source in sources))
        found, length = await images.place(token_ids, sources)
        if length > (max_tokens := max(limits.TEXT_TOKENS, self.context_length)):
            excess = f"it has more than the limit of {max_tokens:,} tokens"
            raise TextError(overflow_message(self.context_length, excess))
        return images.expand(token_ids, found)

    async def decode_images(
        self, prompts: Sequence[tuple[Sequence["PlacedImage"], int]]
    ) -> list[tuple[PromptImage, ...]]:
        """Decode the images of prompts, each given with its `n`. Call `release_images` later."""
        assert self._images is not None
        return await self._images.decode(prompts)

    def release_images(self) -> None:
        if self._images is not None:
            self._images.close()

    async def render(self, chat: Chat) -> RenderedChat:
        if not chat.images:
            return await self._render(chat)
        images = await self._begin_images(len(chat.images))
        rendered = await self._render(chat)
        size = INLINE_SIZE + len(rendered.text)
        return await self._threads.run(size, images.replace_marks, chat, rendered)

    async def _begin_images(self, count: int) -> "RequestImages":
        if cause := self._model.vision_error:
            raise TextError(f"This model cannot take images: {cause}")
        if self._model.vision is None:
            raise TextError(
                "This model takes only text, and the request has an image. Images need a model "
                "with a vision tower, served without --language-model-only."
            )
        if count > (limit := self._image_support.options.max_per_prompt):
            raise TextError(
                f"The prompt has more than the limit of {limit:,} images. Send fewer, or raise "
                "--limit-mm-per-prompt."
            )
        if self._images is None:
            self._images = (await self._image_support.loader()).begin_request(self._model)
        return self._images

    async def _render(self, chat: Chat) -> RenderedChat:
        if chat.involves_tools:
            size = await self._threads.run(INLINE_SIZE + 1, _json_size, chat)
        else:
            size = sum(len(text) + 16 for message in chat.messages for text in message.values())
            # A template variable of any other type than bool may be arbitrarily large.
            has_only_flags = all(isinstance(value, bool) for value in chat.variables.values())
            is_small = size <= INLINE_SIZE and has_only_flags
            if is_small and (rendered := render_if_quick(self._tokenizer, chat)):
                return rendered
        if size > limits.TEMPLATE_CHARS:
            excess = f"its text is past the limit of {limits.TEMPLATE_CHARS:,} characters"
            raise TextError(overflow_message(self.context_length, excess))
        return await self._threads.run(size + INLINE_SIZE, render_chat, self._tokenizer, chat)

    async def plan_reply(
        self, chat: Chat, rendered: RenderedChat, constraint: Constraint | None
    ) -> "ReplyPlan | None":
        """Decide how the reply is parsed and constrained. Return None for plain text."""
        source, options = rendered.template.source, self._tokenizer.chat_options
        may_reason = options.reasoning_parser_for(source) or has_think_tags(source)
        if not chat.offered_tools and not may_reason:
            return None
        size = INLINE_SIZE + (len(rendered.text) if chat.offered_tools else 1)
        return await self._threads.run(size, self._plan_reply, chat, rendered, constraint)

    async def thinking_budget(
        self, max_tokens: int, prompt: list[int], is_open: bool | None
    ) -> ThinkingBudget | None:
        """Prepare a budget. `is_open` is None if only the prompt can show that reasoning began."""
        self._require_vocabulary()
        run, common = self._threads.run, (self._tokenizer, self._vocab_size, max_tokens)
        if is_open is None:
            size = INLINE_SIZE + len(prompt)
            return await run(size, thinking.make_budget_for_text, *common, prompt)
        return await run(INLINE_SIZE + 1, thinking.make_budget, *common, is_open)

    async def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        return await self._threads.run(len(token_ids), self._decode, token_ids, skip_special_tokens)

    def _require_vocabulary(self) -> None:
        if not self._tokenizer.has_vocabulary:
            raise TextError("This server has no tokenizer.")

    def _plan_reply(
        self, chat: Chat, rendered: RenderedChat, constraint: Constraint | None
    ) -> "ReplyPlan":
        from server.frontend.parsers.plan import plan_reply

        options = self._tokenizer.chat_options
        return plan_reply(chat, rendered.text, constraint, rendered.template, options)

    def _decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if sum(map(len, map(self._tokenizer.token_bytes, token_ids))) > limits.DETOKENIZED_BYTES:
            raise TextError(
                f"The tokens decode to more than the limit of {limits.DETOKENIZED_BYTES:,} bytes."
            )
        return self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)

    async def _encode(
        self, source: _Text, add_special_tokens: bool, max_tokens: int
    ) -> list[int] | None:
        """Encode `source`, or return None if a cheaper count already exceeds `max_tokens`."""
        encode: Callable[..., list[int]] = self._tokenizer.encode
        if isinstance(source, RenderedChat):
            encode = source.escaper.encode if source.escaper else encode
            source = source.text
        text = source if isinstance(source, str) else "".join(source)
        max_bytes = self._max_bytes
        size = len(text) if len(text) > max_bytes or text.isascii() else len(text.encode())
        if size > max_bytes:
            raise _TooManyBytesError(f"The text has more than the limit of {max_bytes:,} bytes.")
        safe_size = max(INLINE_SIZE, min(_BYTES_PER_TOKEN * max_tokens, limits.TEXT_TOKENS))
        if size > safe_size and await self._threads.run(size, _exceeds, encode, text, max_tokens):
            return None
        return await self._threads.run(size, encode, source, add_special_tokens=add_special_tokens)


def _exceeds(encode: Callable[..., list[int]], text: str, max_tokens: int) -> bool:
    """Count the tokens of `text` in pieces, which takes little memory and can stop early."""
    count = 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS]
        count += len(encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
        if count > max_tokens:
            return True
    return False


def _json_size(chat: Chat) -> int:
    try:
        return len(msgspec.json.encode([chat.messages, chat.tools]))
    except RecursionError:
        raise TextError("The chat is nested too deeply.") from None
