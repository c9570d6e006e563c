"""What transformers answers to a prompt with image files."""

import io

import torch
from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

from tests.support.image_requests import file_of, noise
from tests.support.vision import (
    IMAGE_PAD,
    reference_image_logprobs,
    save_vision_model,
    tiny_vision_model,
)

FILES = [
    file_of(noise(61, 45)),
    file_of(noise(7, 11, seed=1), "JPEG"),
    file_of(noise(203, 131, "RGBA", seed=2), "WEBP"),
]


class Reference:
    """transformers' model, tokenizer and image processor."""

    def __init__(self, family, folder, seed=0):
        self.model = tiny_vision_model(family, seed)
        self.folder = save_vision_model(self.model, folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def score(self, text, files, output=()):
        """Return the prompt's ids, and the log-probability of each token after its first."""
        images = self.processor(
            [Image.open(io.BytesIO(file)) for file in files], return_tensors="pt"
        )
        lengths = iter((images["image_grid_thw"].prod(-1) // 4).tolist())
        prompt = []
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            prompt += [token] * (next(lengths) if token == IMAGE_PAD else 1)
        tokens = [*prompt, *output]
        rows = reference_image_logprobs(self.model, tokens, **images)[:-1]
        return prompt, rows.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()
