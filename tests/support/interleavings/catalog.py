"""The checkpoints, adapters and questions of the stateful test, and a fresh server's answers."""

import copy
import json
import os
import shutil
from itertools import product

import torch

from tests.support.adapters import tune
from tests.support.editing import HEAD, Q, edit_config, edit_tensors
from tests.support.models import copy_checkpoint, save_model
from tests.support.process import ServerProcess

WEIGHTS, TOKENIZER, CONFIG = FILES = "model.safetensors", "tokenizer.json", "config.json"
# Checkpoint N + 1 is checkpoint N with this one file changed. A folder that is rewritten file by
# file therefore always holds a checkpoint for which there are reference answers.
CHANGED_FILES = (WEIGHTS, TOKENIZER, WEIGHTS, CONFIG)
CHECKPOINTS = range(len(CHANGED_FILES) + 1)
OTHER_CONFIG = CHECKPOINTS[-1]
# The weights of "overflowing" are finite, so only the canary finds the fault, after the write.
BAD_CHECKPOINTS = ("truncated", "nan", "overflowing")
_RECIPES = {
    "wide": {"r": 8, "target_modules": "all-linear"},
    "narrow": {"r": 3, "target_modules": ["q_proj", "v_proj", "down_proj"]},
}
ADAPTERS = tuple(_RECIPES)
BAD_ADAPTERS = ("misshapen", "overflowing")

_PREFIX = "The prompts begin alike, so that a stale prefix would be found in the cache. "
_LONG = {"max_new_tokens": 32, "ignore_eos": True}  # still running when the next action comes
_SEEDED = {"temperature": 0.7, "sampling_seed": 7}
_SCHEMA = {"type": "array", "items": {"enum": ["tea", "ate"]}, "minItems": 4}
QUESTIONS = {
    "greedy": (_PREFIX + "One", _LONG),
    "seeded": (_PREFIX + "Two", _LONG | _SEEDED | {"top_p": 0.9, "frequency_penalty": 0.01}),
    "short": ("A tea", {"max_new_tokens": 4}),
    "chunked": (_PREFIX * 4, {"max_new_tokens": 12}),
    "regex": (_PREFIX + "Three", {"regex": "(tea|ate| ){8}", "max_new_tokens": 32}),
    "schema": ("A list", _SEEDED | {"json_schema": _SCHEMA, "max_new_tokens": 32}),
}
GRAMMAR_QUESTIONS = ("regex", "schema")


def request_body(question):
    text, sampling = QUESTIONS[question]
    return {
        "text": text,
        "sampling_params": {"temperature": 0} | sampling,
        "return_logprob": True,
        "logprob_start_len": 0 if question == "short" else -1,  # Scoring skips the prefix cache.
    }


def answer_of(reply):
    """Return the parts of a reply of /generate that must repeat to the bit."""
    keys = ("finish_reason", "prompt_tokens", "input_token_logprobs", "output_token_logprobs")
    meta_info = {key: reply["meta_info"][key] for key in keys}
    return {"text": reply["text"], "output_ids": reply["output_ids"]} | meta_info


def _perturbed(model, seed):
    """Return a copy that has other log-probabilities, but usually the same best token."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=1e-4)
    return model


class Catalog:
    """Saves the folders under `root`. Tests copy a folder before they change it."""

    def __init__(self, model, root):
        self.root, self.draft = root, root / "draft"
        self._save_checkpoints(model)
        self._save_bad_checkpoints()
        self._save_adapters(model)
        _perturbed(model, seed=100).save_pretrained(self.draft)  # no tokenizer, so it fits all
        self._references = {}

    def checkpoint(self, name):
        return self.root / f"checkpoint-{name}"

    def adapter(self, name):
        return self.root / f"adapter-{name}"

    def references(self, tp_size):
        """Return a fresh server's answers, by checkpoint, adapter and question."""
        if tp_size not in self._references:
            answers = self._references[tp_size] = self._ask_fresh_server(tp_size)
            distinct = {json.dumps(answer) for answer in answers.values()}
            assert len(distinct) == len(answers), "A mix-up of two equal answers would not show."
        return self._references[tp_size]

    def _ask_fresh_server(self, tp_size):
        """Load each checkpoint once, into storage of its own, and ask one question at a time."""
        models = [f"m{index}={self.checkpoint(index)}" for index in CHECKPOINTS]
        pairs = product(CHECKPOINTS, ADAPTERS)
        adapters = [f"m{index}:{name}={self.adapter(name)}" for index, name in pairs]
        flags = ["--models", *models, "--max-loaded-models", len(models), "--lora-paths", *adapters]
        flags += ["--tp-size", tp_size, "--disable-radix-cache", "--max-total-tokens", 1024]
        answers = {}
        with ServerProcess(*flags) as server:
            server.wait_ready()
            for index, adapter, question in product(CHECKPOINTS, (None, *ADAPTERS), QUESTIONS):
                body = request_body(question) | {"model": f"m{index}", "lora_path": adapter}
                response = server.http.post("/generate", json=body)
                assert response.status_code == 200, response.text
                answers[index, adapter, question] = answer_of(response.json())
        return answers

    def _save_checkpoints(self, model):
        folder = save_model(model, self.checkpoint(0))
        for index, name in enumerate(CHANGED_FILES, 1):
            folder = copy_checkpoint(folder, self.checkpoint(index))
            if name == WEIGHTS:
                _perturbed(model, seed=index).save_pretrained(self.root / "scratch")
                shutil.copyfile(self.root / "scratch" / name, folder / name)
            elif name == TOKENIZER:
                tokenizer = json.loads((folder / name).read_text())
                ids = tokenizer["model"]["vocab"]
                ids["e"], ids["t"] = ids["t"], ids["e"]
                (folder / name).write_text(json.dumps(tokenizer))
            else:
                edit_config(folder, rms_norm_eps=1e-3)

    def _save_bad_checkpoints(self):
        for name in BAD_CHECKPOINTS:
            copy_checkpoint(self.checkpoint(0), self.checkpoint(name))
        os.truncate(self.checkpoint("truncated") / WEIGHTS, 100_000)
        with edit_tensors(self.checkpoint("nan")) as tensors:
            tensors[Q][-1, -1] = torch.nan
        with edit_tensors(self.checkpoint("overflowing")) as tensors:
            tensors[HEAD].fill_(3e38)

    def _save_adapters(self, model):
        for seed, name in enumerate(ADAPTERS):
            # The adapters are weak, so that the draft model is usually right for them too.
            tune(model, self.adapter(name), seed, lora_alpha=0.01, **_RECIPES[name])
        for name, changes in (("misshapen", {"r": 5}), ("overflowing", {"lora_alpha": 1e38})):
            folder = copy_checkpoint(self.adapter("wide"), self.adapter(name))
            edit_config(folder, name="adapter_config.json", **changes)
