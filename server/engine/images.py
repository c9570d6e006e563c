"""Decides when the prompts' images are encoded, and keeps their features on each rank.

Encoding an image can take as long as many prefill chunks. So it is done in slices, one before each
step, and a sequence waits at its image while the others run. This is imported only for a model with
a vision tower.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Generator, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from server.core.buffer import Buffer
from server.core.device import Device, ReadBack
from server.core.protocol import PromptImage
from server.engine.batch import EncodeSlice, ImageSpan

if TYPE_CHECKING:
    from server.engine.sequence import Sequence
    from server.models.vision import VisionTower

# Features that no running sequence needs are kept up to this size. A hybrid's cached prefix can end
# a few tokens before an image does, and those tokens should not cost another encoding.
_SPARE_TOKENS = 4096

_Key = tuple[str, bytes]  # the cache salt, and the image's digest


class _Entry(NamedTuple):
    id: int
    tokens: int


class ImageScheduler:
    """Rank 0's record of the images whose features the ranks hold. It has no tensors.

    Invariants:
    - At most one image is being encoded. With it, the images held have at most `max_tokens` tokens.
    - The next image of a running sequence is not dropped, so that sequence can always go on.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens, self._ids = max_tokens, itertools.count()
        self._encoded: OrderedDict[_Key, _Entry] = OrderedDict()  # least recently used first
        self._encoding: tuple[_Key, _Entry] | None = None
        self._dropped: list[int] = []  # ids that the ranks free when the next image starts

    def ready_tokens(self, sequence: Sequence) -> int:
        """Count the sequence's next tokens, up to the first image that is not encoded."""
        for image in sequence.images_left():
            if _key(sequence, image) not in self._encoded:
                return max(0, image.start - sequence.num_scheduled)
        return sequence.length - sequence.num_scheduled

    def spans(self, sequence: Sequence, count: int) -> tuple[ImageSpan, ...]:
        """Find the features for the sequence's next `count` tokens."""
        spans, position = [], sequence.num_scheduled
        for image in sequence.images_left():
            start, stop = max(image.start, position), min(image.stop, position + count)
            if start < stop:
                self._encoded.move_to_end(key := _key(sequence, image))
                image_id = self._encoded[key].id
                spans.append(
                    ImageSpan(start - position, stop - start, image_id, start - image.start)
                )
        return tuple(spans)

    def next_slice(self, running: Iterable[Sequence]) -> EncodeSlice | None:
        """Go on with the image that is being encoded, or start the one that is needed first."""
        needed = _next_images(running)
        if self._encoding is not None and self._encoding[0] not in needed:
            self._encoding = None  # Its sequences were aborted or preempted.
        if self._encoding is not None:
            return EncodeSlice(self._encoding[1].id)
        key = next((key for key in needed if key not in self._encoded), None)
        if key is None:
            return None
        tokens = needed[key].stop - needed[key].start
        if not self._make_room(tokens, needed):
            return None
        self._encoding = key, _Entry(image_id := next(self._ids), tokens)
        dropped, self._dropped = self._dropped, []
        return EncodeSlice(image_id, needed[key].pixels, dropped)

    def finish_image(self) -> None:
        assert self._encoding is not None
        (key, entry), self._encoding = self._encoding, None
        self._encoded[key] = entry

    def flush(self, running: Iterable[Sequence]) -> None:
        needed = _next_images(running)
        for key in self._encoded.keys() - needed.keys():
            self._dropped.append(self._encoded.pop(key).id)
        if self._encoding is not None and self._encoding[0] not in needed:
            self._encoding = None

    def _make_room(self, tokens: int, needed: dict[_Key, PromptImage]) -> bool:
        """Evict features that are not needed next. Return True if `tokens` more now fit."""
        total = tokens + sum(entry.tokens for entry in self._encoded.values())
        for key in [key for key in self._encoded if key not in needed]:
            if total > min(_SPARE_TOKENS, self._max_tokens):
                entry = self._encoded.pop(key)
                self._dropped.append(entry.id)
                total -= entry.tokens
        return total <= self._max_tokens or not self._encoded


def _key(sequence: Sequence, image: PromptImage) -> _Key:
    return sequence.request.cache_salt, image.digest


def _next_images(running: Iterable[Sequence]) -> dict[_Key, PromptImage]:
    """Return the first image that each sequence has yet to run, in the sequences' order."""
    unfinished = [sequence for sequence in running if sequence.has_images_left]
    images = ((seq, seq.images_left()[0]) for seq in sorted(unfinished, key=attrgetter("order")))
    return {_key(sequence, image): image for sequence, image in images}


class ImageEncoder:
    """Runs the slices on one rank. Every rank has the whole tower, and gets the same features."""

    def __init__(self, device: Device, slice_flops: float) -> None:
        self.features: dict[int, Buffer] = {}  # by the image's id
        self._device, self._slice_flops = device, slice_flops
        self._last_slice: ReadBack | None = None  # arrives when the device has run that slice
        self._encoding: Generator[None, None, Buffer] | None = None

    def run(self, tower: VisionTower, work: EncodeSlice) -> bool:
        """Run one slice. Return True if it was the image's last."""
        if self._last_slice is not None:  # A GPU would otherwise queue a whole image at once.
            self._last_slice.wait()
        for image_id in work.dropped:
            self.features.pop(image_id, None)
        if work.pixels is not None:
            self._encoding = tower.encode(work.pixels, self._slice_flops)
        assert self._encoding is not None
        try:
            next(self._encoding)
        except StopIteration as end:
            self.features[work.image_id], self._encoding = end.value, None
        self._last_slice = self._device.read_back([self._device.int_zeros(1)])
        return self._encoding is None

    def clear(self) -> None:
        self.features, self._encoding = {}, None
