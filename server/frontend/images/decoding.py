"""Reads image files with Pillow, for `loader`. These functions block, so they run on threads.

Pillow's limits and filters are global, and `Engine` shares them with its user's code. So this
module changes none of them, and checks its own limits from the file's header.
"""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

from PIL import ExifTags, Image
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from server.core.protocol import Pixels
from server.frontend import limits
from server.frontend.errors import ImageError
from server.frontend.images.preprocessor import Preprocessor

_TOO_MANY_PIXELS = "has more than the limit of {:,} pixels. Scale it down"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"iCCP", b"iTXt", b"zTXt")
_PNG_EXIF_KEYWORD = b"Raw profile type exif"  # ImageMagick stores EXIF in a text chunk
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_size(file: bytes) -> tuple[int, int]:
    """Read the width and height from the header. An EXIF rotation may swap them later."""
    with _as_image_errors():
        return _open(file).size


def decode(file: bytes, preprocessor: Preprocessor) -> tuple[Pixels, bytes]:
    """Decode and resize the file's first frame. Return its pixels and their digest."""
    with _as_image_errors():
        image = _open(file)
        image.load()
        transpose = _find_transpose(image)
        # Each step replaces `image`, so that at most three full-size copies exist at once.
        if image.mode == "I;16":
            image = _to_8_bits(image)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if image.mode != "RGB":
            image = image.convert("RGB")
        if transpose is not None:
            image = image.transpose(transpose)
        image = image.resize(preprocessor.target_size(*image.size), preprocessor.resample)
    scale, offset = preprocessor.scale, preprocessor.offset
    pixels = Pixels(
        height=image.height, width=image.width, rgb=image.tobytes(), scale=scale, offset=offset
    )
    digest = hashlib.sha256(struct.pack("<2q6d", image.height, image.width, *scale, *offset))
    digest.update(pixels.rgb)
    return pixels, digest.digest()[:16]


def _open(file: bytes) -> Image.Image:
    """Choose the format by the file's content, since clients often give the wrong media type."""
    image: Image.Image
    if file.startswith(_PNG_SIGNATURE):
        image = PngImageFile(BytesIO(_without_compressed_metadata(file)))
    elif file.startswith(b"\xff\xd8\xff"):
        image = JpegImageFile(BytesIO(file))
    elif file.startswith(b"RIFF") and file[8:12] == b"WEBP":
        image = WebPImageFile(BytesIO(file))
    elif file.startswith((b"GIF87a", b"GIF89a")):
        _check_size(*struct.unpack_from("<2H", file, 6))  # Opening a GIF can fill a whole frame.
        image = GifImageFile(BytesIO(file))
    else:
        raise ImageError("is not a PNG, JPEG, WebP or GIF file")
    _check_size(*image.size)
    return image


def _without_compressed_metadata(png: bytes) -> bytes:
    """Remove colour profiles and texts. Pillow refuses a file if one inflates past 1 MiB."""
    kept, copied, start = bytearray(), 0, len(_PNG_SIGNATURE)
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        stop = start + length + 12  # A chunk also has a length, a kind and a checksum.
        if kind in _PNG_METADATA and not png.startswith(_PNG_EXIF_KEYWORD, start + 8):
            kept += png[copied:start]
            copied = stop
        start = stop
    return bytes(kept) + png[copied:]


def _check_size(width: int, height: int) -> None:
    if width * height > limits.IMAGE_PIXELS:
        raise ImageError(_TOO_MANY_PIXELS.format(limits.IMAGE_PIXELS))


def _find_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # Viewers show a photo whose EXIF block is damaged, and so do we.
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey levels, which Pillow's own conversion would clip to white."""
    levels = [level >> 8 for level in range(2**16)]
    if (transparent := image.info.pop("transparency", None)) is not None:
        levels[transparent] = 255
    return image.convert("I").point(levels, "L")


@contextmanager
def _as_image_errors() -> Iterator[None]:
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(_TOO_MANY_PIXELS.format(limits.IMAGE_PIXELS)) from None
    except Exception:  # Pillow raises many types, and its messages can quote the file.
        raise ImageError("is damaged or incomplete") from None
