"""Answers chats about images with transformers' `generate`, for `benchmarks.images`.

`transformers serve` cannot load Qwen's processor without torchvision, which only its video half
needs. This takes the same steps with the image half.
"""

import argparse
import base64
import io
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessorPil

IMAGE_PAD = "<|image_pad|>"


class Chat:
    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype="auto").eval()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    @torch.inference_mode()
    def answer(self, body):
        """Answer one message that starts with an image."""
        url = body["messages"][0]["content"][0]["image_url"]["url"]
        image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        inputs = self.processor([image], return_tensors="pt")
        image_tokens = len(inputs["pixel_values"]) // self.processor.merge_size**2
        text = self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False
        )
        prompt = self.tokenizer(
            text.replace(IMAGE_PAD, IMAGE_PAD * image_tokens), return_tensors="pt"
        ).input_ids
        (output,) = self.model.generate(
            prompt,
            **inputs,
            mm_token_type_ids=(prompt == self.model.config.image_token_id).int(),
            min_new_tokens=body["max_tokens"],
            max_new_tokens=body["max_tokens"],
            do_sample=False,
        )
        answer = output[prompt.shape[1] :]
        return {
            "choices": [{"message": {"content": self.tokenizer.decode(answer)}}],
            "usage": {"prompt_tokens": prompt.shape[1], "completion_tokens": len(answer)},
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps(self.server.chat.answer(body)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    chat = Chat(args.folder)
    with HTTPServer(("127.0.0.1", args.port), Handler) as server:
        server.chat = chat
        server.serve_forever()


if __name__ == "__main__":
    main()
