"""Takes a request's images from their sources to `PromptImage`s, for `tokenization` and `inputs`.

An image is first only measured, from its header. That gives the prompt's length, so a request that
is past a limit or too long for the context is refused before any pixel takes memory.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from server.core.protocol import Pixels, PromptImage
from server.frontend import limits
from server.frontend.errors import ImageError, TextError
from server.frontend.images import decoding, placeholders, sources
from server.frontend.images.preprocessor import read_preprocessor
from server.frontend.lifecycle import ServedModel
from server.frontend.request import Chat, ImageSource
from server.frontend.text.options import ImageOptions
from server.frontend.text.rendering import RenderedChat

_LARGE_PIXELS = 2**23  # a little more than a 4K screen


@dataclass(frozen=True, eq=False)
class ImageFile:
    """A file whose header has been read."""

    content: bytes
    number: int  # in the first prompt that has it, counting from 1
    file_pixels: int
    resized_pixels: int
    num_tokens: int


class PlacedImage(NamedTuple):
    start: int
    file: ImageFile

    @property
    def stop(self) -> int:
        return self.start + self.file.num_tokens


class PixelBudget:
    """Makes requests wait, in order, while unfinished ones hold too many decoded pixels."""

    def __init__(self) -> None:
        self._held = 0
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    async def reserve(self, pixels: int) -> None:
        async with self._turn:
            while self._held + pixels > limits.HELD_PIXELS:
                self._released.clear()
                await self._released.wait()
            self._held += pixels

    def release(self, pixels: int) -> None:
        self._held -= pixels
        self._released.set()


class ImageLoader:
    """Holds the pixel budget and the decoding threads that all of a server's requests share.

    Large images are decoded on one thread, to bound the memory.
    """

    def __init__(self, options: ImageOptions) -> None:
        self.options = options
        self.budget = PixelBudget()
        self.small_threads = ThreadPoolExecutor(2, "image")
        self.large_thread = ThreadPoolExecutor(1, "large-image")

    def begin_request(self, model: ServedModel) -> "RequestImages":
        return RequestImages(self, model)


class RequestImages:
    """The images of one request, which may be a batch, for one model snapshot.

    Invariants:
    - Each distinct source is read once and decoded once.
    - `_reserved` pixels of the server's budget are held from `decode` until `close`.
    """

    def __init__(self, loader: ImageLoader, model: ServedModel) -> None:
        assert model.vision is not None
        self._loader = loader
        self._vision = model.vision
        self._tokenizer = model.tokenizer
        self._token_id = model.vision.config.image_token_id
        self._preprocessor = read_preprocessor(model.vision.preprocessor, model.vision.config)
        self._files: dict[str, ImageFile] = {}
        self._file_bytes = self._reserved = 0
        self._fetch_seconds_left: float = limits.FETCH_SECONDS

    def replace_marks(self, chat: Chat, rendered: RenderedChat) -> RenderedChat:
        """Put the template's text for an image in place of each mark. This blocks."""
        if not (image_token := self._tokenizer.backend.id_to_token(self._token_id)):
            raise TextError("The tokenizer lacks the model's image token.")
        return placeholders.replace_marks(chat, rendered, image_token)

    async def place(
        self, token_ids: list[int], images: Sequence[ImageSource | None]
    ) -> tuple[list[tuple[range, ImageFile]], int]:
        """Find each image's placeholder. Also return the prompt's length once it is expanded."""
        files = [None if image is None else await self._measure(image) for image in images]
        lengths = [None if file is None else file.num_tokens for file in files]
        spans = await asyncio.to_thread(placeholders.find_spans, token_ids, self._token_id, lengths)
        found = list(zip(spans, filter(None, files), strict=True))
        return found, len(token_ids) + sum(file.num_tokens - len(span) for span, file in found)

    def expand(
        self, token_ids: list[int], found: Sequence[tuple[range, ImageFile]]
    ) -> tuple[list[int], list[PlacedImage]]:
        """Give each image all of its tokens."""
        prompt: list[int] = []
        placed, copied = [], 0
        for span, file in found:
            prompt += token_ids[copied : span.start]
            placed.append(PlacedImage(len(prompt), file))
            prompt += [self._token_id] * file.num_tokens
            copied = span.stop
        return prompt + token_ids[copied:], placed

    async def decode(
        self, prompts: Sequence[tuple[Sequence[PlacedImage], int]]
    ) -> list[tuple[PromptImage, ...]]:
        """Decode the images of prompts, each given with its `n`, and wait for the vision tower."""
        files = dict.fromkeys(image.file for images, _ in prompts for image in images)
        file_pixels, remedy = sum(file.file_pixels for file in files), "Send fewer or smaller ones"
        limits.check(file_pixels, limits.DECODED_PIXELS, "pixels in its images", None, remedy)
        pixels = sum(n * image.file.resized_pixels for images, n in prompts for image in images)
        what = "pixels in its resized images, with each counted n times"
        limits.check(pixels, limits.RESIZED_PIXELS, what, None, remedy)
        await self._loader.budget.reserve(pixels)
        self._reserved += pixels
        decoded, loader, side = {}, self._loader, self._preprocessor.token_pixels
        for file in files:
            is_large = max(file.file_pixels, file.resized_pixels) > _LARGE_PIXELS
            threads = loader.large_thread if is_large else loader.small_threads
            with _naming_errors(file.number):
                work = threads.submit(decoding.decode, file.content, self._preprocessor)
                decoded[file] = await asyncio.wrap_future(work)
        self._files.clear()
        await self._vision.wait_until_verified()
        return [
            tuple(_prompt_image(start, *decoded[file], side) for start, file in images)
            for images, _ in prompts
        ]

    def close(self) -> None:
        self._loader.budget.release(self._reserved)
        self._reserved = 0

    async def _measure(self, image: ImageSource) -> ImageFile:
        if image.url in self._files:
            return self._files[image.url]
        run, threads = asyncio.get_running_loop().run_in_executor, self._loader.small_threads
        with _naming_errors(image.number):
            if sources.is_web_url(image.url):
                content = await self._fetch(image.url)
            else:
                content = await run(threads, sources.read_inline, image.url)
            width, height = await run(threads, decoding.read_size, content)
            # A rotation swaps these two, and so does not change the number of tokens.
            new_width, new_height = self._preprocessor.target_size(width, height)
        self._file_bytes += len(content)
        what, remedy = "bytes of image files", "Send fewer or smaller ones"
        limits.check(self._file_bytes, limits.BODY_BYTES, what, None, remedy)
        resized = new_width * new_height
        num_tokens = resized // self._preprocessor.token_pixels**2
        file = ImageFile(content, image.number, width * height, resized, num_tokens)
        self._files[image.url] = file
        return file

    async def _fetch(self, url: str) -> bytes:
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(self._fetch_seconds_left):
                return await sources.fetch(url, self._loader.options.allowed_hosts)
        except TimeoutError:
            limit = f"the limit of {limits.FETCH_SECONDS} s for a request's downloads"
            raise ImageError(f"did not arrive within {limit}") from None
        finally:
            self._fetch_seconds_left -= time.monotonic() - started_at


def _prompt_image(start: int, pixels: Pixels, digest: bytes, side: int) -> PromptImage:
    rows, columns = pixels.height // side, pixels.width // side
    return PromptImage(start=start, rows=rows, columns=columns, digest=digest, pixels=pixels)


@contextmanager
def _naming_errors(number: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise TextError(f"Image {number} {error}.") from None
