"""Finds where a prompt's images belong, for `loader`.

A chat reaches its template with a random mark in place of each image. After rendering, each mark
becomes the text that the template writes for an image. An image can therefore be wherever text can,
even in a tool's result, and no text that a client spells is ever taken for an image.
"""

from collections.abc import Sequence

from msgspec import structs

from server.frontend.errors import TextError
from server.frontend.request import IMAGE_MARK, Chat, ImageSource
from server.frontend.text.rendering import RenderedChat

_SEPARATOR = "97318264"
_REMEDY = "Start the server with the model's own chat template."


def replace_marks(chat: Chat, rendered: RenderedChat, image_token: str) -> RenderedChat:
    """Write one image token for each mark, and note which of the text's image tokens those are."""
    pieces = IMAGE_MARK.split(rendered.text)
    texts, marks = pieces[::2], pieces[1::2]
    sent = {mark for message in chat.messages for mark in IMAGE_MARK.findall(message["content"])}
    sources = {image.mark: image for image in chat.images}
    if sent != set(marks) or not sent <= sources.keys():
        raise TextError(f"The chat template leaves an image out of the prompt. {_REMEDY}")
    spellings = _spell_images(chat, rendered, len(marks), image_token)
    images: list[ImageSource | None] = [None] * texts[0].count(image_token)
    for mark, text in zip(marks, texts[1:], strict=True):
        images += [sources[mark], *[None] * text.count(image_token)]
    pieces[1::2] = spellings
    return structs.replace(rendered, text="".join(pieces), images=images)


def _spell_images(chat: Chat, rendered: RenderedChat, count: int, image_token: str) -> list[str]:
    """Ask the template for the text of each image, which it may number."""
    separator = {"type": "text", "text": _SEPARATOR}
    message = {"role": "user", "content": [separator, *[{"type": "image"}, separator] * count]}
    try:
        text = rendered.template.render([message], False, chat.variables)
    except TextError:
        text = ""
    spellings = text.split(_SEPARATOR)[1:-1]
    if [spelling.count(image_token) for spelling in spellings] != [1] * count:
        raise TextError(f"The chat template cannot show images. {_REMEDY}")
    return spellings


def find_spans(
    token_ids: list[int], image_token_id: int, lengths: Sequence[int | None]
) -> list[range]:
    """Find each image's placeholder in the prompt. `lengths` has each image's number of tokens.

    Each image has one image token, or else each already has all of its tokens, as a processor on
    the client leaves them. A length of None skips an image token that is not an image.
    """
    found = token_ids.count(image_token_id)
    is_expanded = found != len(lengths)
    if is_expanded and (None in lengths or found != sum(filter(None, lengths))):
        raise TextError(
            f"The prompt has {found} image tokens for {len(lengths)} images. Write "
            "<|vision_start|><|image_pad|><|vision_end|> once for each image."
        )
    spans, stop = [], 0
    for length in lengths:
        start = token_ids.index(image_token_id, stop)
        stop = start + (length if length and is_expanded else 1)
        if token_ids[start:stop].count(image_token_id) != stop - start:
            raise TextError(f"The image at token {start} needs a run of {length} image tokens.")
        if length is not None:
            spans.append(range(start, stop))
    return spans
