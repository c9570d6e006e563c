"""Image files, and a scripted server that takes them."""

import base64
import io
import json

import numpy
from PIL import Image

from server.core.config import VisionConfig
from server.frontend.lifecycle import ServedVision
from server.frontend.text.options import ChatOptions
from server.frontend.text.tokenizer import load_tokenizer
from tests.support.scripted import ScriptedServer
from tests.support.vision import IMAGE_PAD, TOKEN_PIXELS

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
TOWER = VisionConfig(
    depth=1,
    hidden_size=8,
    intermediate_size=8,
    num_heads=1,
    patch_size=TOKEN_PIXELS // 2,
    temporal_patch_size=2,
    merge_size=2,
    num_positions=4,
    image_token_id=IMAGE_PAD,
)


def noise(width=24, height=16, mode="RGB", seed=0):
    values = numpy.random.default_rng(seed).integers(256, size=(height, width, 4), dtype="uint8")
    return Image.fromarray(values).convert(mode)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def url_of(image):
    return f"data:image/png;base64,{base64_of(image)}"


def part_of(image):
    url = image if isinstance(image, str) else url_of(image)
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


class ScriptedTower:
    error = None

    async def wait_until_verified(self):
        if self.error:
            raise self.error


def scripted_vision_server(folder, template=None, special_tokens=False, **options):
    chat_options = ChatOptions(special_tokens_in_messages=special_tokens)
    tokenizer = load_tokenizer(folder, folder, template, chat_options=chat_options)
    preprocessor = json.loads((folder / "preprocessor_config.json").read_text())
    vision = ServedVision(TOWER, preprocessor, ScriptedTower())
    return ScriptedServer(tokenizer, vision=vision, **options)
