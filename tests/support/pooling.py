"""Small embedding models and rerankers, and a server that runs one in the test's own process."""

import asyncio
import json

import torch

from launcher.checkpoint.resolve import resolve
from launcher.settings.fields import Settings
from launcher.wiring import checkpoint_options
from server.core.protocol import Abort, StepResult
from server.frontend.engine_client import EngineClient
from server.frontend.lifecycle import ServedModel
from server.frontend.text.tokenizer import BUILT_IN_TEMPLATES
from tests.support import engine
from tests.support.models import save_model, tiny_model
from tests.support.scripted import ScriptedServer

QWEN_TEMPLATE = BUILT_IN_TEMPLATES / "qwen3-reranker.jinja"
CONTEXT = 512
# Longer than a chunk, of one token, and with a prefix in common.
TEXTS = ["The quick brown fox jumps over the lazy dog. " * 2, "a", "The quick brown fox jumps. é"]


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, **configs):
    """As sentence-transformers has long saved them. Each keyword is a module after the decoder."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(configs.items(), 1):
        modules.append({"path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"})
        if config is not None:
            write_json(folder / f"{index}_{name}/config.json", config)
    write_json(folder / "modules.json", modules)


def save_embedder(folder, seed=0):
    """With no head, as Qwen3-Embedding is. Returns transformers' model."""
    model = tiny_model("qwen3", seed).model
    save_model(model, folder)
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    write_modules(folder, Pooling=pooling, Normalize=None)
    usage = {"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": None}
    write_json(folder / "config_sentence_transformers.json", usage)
    return model


def save_classifier(folder):
    from transformers import AutoModelForSequenceClassification

    causal = tiny_model("qwen3", num_labels=1, pad_token_id=257)
    model = AutoModelForSequenceClassification.from_config(causal.config).float().eval()
    model.model = causal.model
    model.score.weight.data = causal.lm_head.weight.data[:1].clone()
    save_model(model, folder)
    return model


@torch.no_grad()
def hidden_states(model, tokens):
    return model(torch.tensor([list(tokens)])).last_hidden_state[0]


def assert_close(ours, theirs, tolerance=2e-4):
    torch.testing.assert_close(torch.tensor(ours), torch.as_tensor(theirs), atol=tolerance, rtol=0)


class LocalServer(ScriptedServer):
    """The real routes, plan and engine, with chunks of 24 tokens, but no process to start."""

    def __init__(self, folder, **settings):
        checkpoint = resolve(checkpoint_options(Settings(model_path=str(folder), **settings)))
        tokenizer, config = checkpoint.load_tokenizer(), checkpoint.config
        self.core = engine.core_for(
            engine.load(checkpoint.weights.plan, mapped=True), chunked_prefill_size=24
        )
        self.client, self.paused = EngineClient(self._receive), False
        super().__init__(tokenizer, ready=False, admin_api_key="admin")
        task, sizes = checkpoint.task, (config.vocab_size, CONTEXT)
        self.lifecycle._model = ServedModel(
            "tiny", self.client, tokenizer, *sizes, {}, task, config.hidden_size
        )
        self.call(self.lifecycle.become, "ready")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def ids(self, text):
        return self.tokenizer.encode(text)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def embed(self, texts, **body):
        return [
            each["embedding"] for each in self.post("/v1/embeddings", input=texts, **body)["data"]
        ]

    def scores(self, query, documents, **body):
        """In the order of the documents."""
        ranked = self.post("/v1/rerank", query=query, documents=documents, **body)
        return [each["score"] for each in sorted(ranked, key=lambda each: each["index"])]

    def _receive(self, message):
        if isinstance(message, Abort):
            self.core.scheduler.remove(message.id)
        else:
            self.core.scheduler.submit(message)
            asyncio.get_running_loop().call_soon(self._run)

    @torch.inference_mode()
    def _run(self):
        while self.core.scheduler.has_work and not self.paused:
            self.client.receive(StepResult(self.core.step() or [], self.core.scheduler.stats()))
