"""Files become the pixels that transformers' processor makes of them, or are refused."""

import io
import struct
import zlib
from copy import deepcopy

import numpy
import pytest
from PIL import Image, ImageOps, PngImagePlugin
from transformers import Qwen2VLImageProcessorPil

from server.core.config import MAX_IMAGE_TOKENS
from server.frontend.errors import ImageError, TextError
from server.frontend.images.decoding import decode, read_size
from server.frontend.images.preprocessor import read_preprocessor
from tests.support.image_requests import TOWER, file_of, noise

PATCHES = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
KEYS = PATCHES | {"size": {"shortest_edge": 256, "longest_edge": 4096}}


def decoded(file, keys=KEYS):
    return decode(file, read_preprocessor(keys, TOWER))


def assert_equals_transformers(file, keys=KEYS):
    processor = Qwen2VLImageProcessorPil.from_dict(deepcopy(keys))
    expected = processor(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    pixels, _ = decoded(file, keys)
    rgb = numpy.frombuffer(pixels.rgb, "uint8").reshape(pixels.height, pixels.width, 3)
    patches, *grid = processor.patchify(
        (rgb * pixels.scale + pixels.offset).transpose(2, 0, 1), 4, 2, 2
    )
    assert [1, *grid] == list(expected["image_grid_thw"][0])
    numpy.testing.assert_allclose(patches, expected["pixel_values"], rtol=1e-6, atol=1e-5)
    width, height = read_preprocessor(keys, TOWER).target_size(*read_size(file))
    assert width * height == pixels.width * pixels.height


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        ("PNG", "P", {"transparency": bytes(range(256))}),
        ("PNG", "L", {"transparency": 128}),
        *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"progressive": True}),
        ("WEBP", "RGB", {}),
        ("WEBP", "RGBA", {"lossless": True}),
        ("GIF", "P", {"transparency": 3}),
        *(
            (kind, "RGB", {"save_all": True, "append_images": [noise(37, 29, seed=1)]})
            for kind in ("GIF", "PNG", "WEBP", "MPO")
        ),
    ],
)
def test_every_kind_of_file(kind, mode, options):
    assert_equals_transformers(file_of(noise(37, 29, mode), kind, **options))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_exif_orientation(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        assert_equals_transformers(file_of(noise(61, 19), kind, exif=exif))


def test_a_damaged_exif_block_is_ignored():
    assert decoded(file_of(noise(), exif=b"Exif\0\0junk")) == decoded(file_of(noise()))


def test_a_png_may_have_large_metadata_and_imagemagicks_exif():
    texts, exif = PngImagePlugin.PngInfo(), Image.Exif()
    exif[0x0112] = 6
    texts.add_itxt("XML:com.adobe.xmp", "<rdf:li>Photoshop's history</rdf:li>" * 10**5, zip=True)
    texts.add_text("Raw profile type exif", f"\nexif\n32\n{exif.tobytes().hex()}", zip=True)
    file = file_of(noise(), pnginfo=texts, icc_profile=bytes(2**21))
    assert decoded(file) == decoded(file_of(noise(), exif=exif)) != decoded(file_of(noise()))


def test_16_bit_grey_is_scaled_and_not_clipped():
    grey = noise(mode="L")
    deep = Image.fromarray(numpy.asarray(grey).astype("uint16") * 257)
    assert decoded(file_of(deep)) == decoded(file_of(grey))
    level = grey.getpixel((0, 0))
    transparent = file_of(deep, transparency=level * 257)
    assert decoded(transparent) == decoded(file_of(grey, transparency=level))


@pytest.mark.parametrize(
    "keys",
    [
        KEYS,
        PATCHES,
        PATCHES | {"min_pixels": 1000, "max_pixels": 2000},
        KEYS | {"min_pixels": None, "max_pixels": 700},
        PATCHES
        | {"size": {"min_pixels": 9, "max_pixels": 99}, "min_pixels": 500, "max_pixels": 900},
        KEYS | {"image_mean": 0.5, "image_std": [0.1, 0.2, 0.3], "resample": 2},
        KEYS | {"do_normalize": False, "rescale_factor": 0.5},
        KEYS | {"do_rescale": False, "do_normalize": False},
    ],
)
def test_every_spelling_of_the_config_at_odd_sizes(keys):
    for size in [(1, 1), (3, 7), (20, 28), (12, 36), (131, 97), (200, 1), (5, 999)]:
        assert_equals_transformers(file_of(noise(*size)), keys)


def test_without_resizing_the_sides_must_fit():
    assert_equals_transformers(file_of(noise(8, 16)), KEYS | {"do_resize": False})
    with pytest.raises(ImageError, match="multiples of 8"):
        decoded(file_of(noise(9, 16)), KEYS | {"do_resize": False})


def test_no_config_gives_an_image_more_tokens_than_the_engine_takes():
    width, height = read_preprocessor({"max_pixels": 10**9}, TOWER).target_size(5000, 3000)
    assert 0.98 * MAX_IMAGE_TOKENS < width * height / 64 <= MAX_IMAGE_TOKENS
    with pytest.raises(ImageError, match="16,384 tokens"):
        read_preprocessor({"min_pixels": 10**9}, TOWER).target_size(50, 30)


@pytest.mark.parametrize("keys", [{}, {"patch_size": 14}, {"image_std": 0}, {"size": 224}])
def test_a_config_that_cannot_be_followed_is_refused(keys):
    with pytest.raises(TextError, match=r"Copy preprocessor_config\.json"):
        read_preprocessor(keys, TOWER)


def test_the_digest_covers_the_values_the_shape_and_the_normalization():
    wide, tall, other = (
        file_of(Image.new("RGB", size, colour))
        for size, colour in [((32, 16), "red"), ((16, 32), "red"), ((16, 32), "blue")]
    )
    results = [*map(decoded, (wide, tall, other)), decoded(wide, KEYS | {"image_mean": 0})]
    assert len({digest for _, digest in results}) == 4


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    file = file_of(noise(64, 64), kind)
    for length in (0, 7, 13, 30, len(file) // 2):
        with pytest.raises(ImageError, match=r"damaged|not a PNG"):
            decoded(file[:length])


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS"])
def test_other_formats_are_refused(kind):
    with pytest.raises(ImageError, match="not a PNG, JPEG, WebP or GIF"):
        read_size(file_of(noise(), kind))


@pytest.mark.parametrize("side", [8193, 60000])
def test_too_many_pixels_are_refused_from_the_header(side):
    png, gif, jpeg = (file_of(noise(), kind) for kind in ("PNG", "GIF", "JPEG"))
    header = b"IHDR" + struct.pack(">2I", side, side) + png[24:29]
    frame = jpeg.index(b"\xff\xc0") + 5
    for file in (
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
        gif[:6] + struct.pack("<2H", side, side) + gif[10:],
        jpeg[:frame] + struct.pack(">2H", side, side) + jpeg[frame + 4 :],
    ):
        with pytest.raises(ImageError, match="67,108,864 pixels"):
            read_size(file)
