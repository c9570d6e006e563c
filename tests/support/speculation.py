"""Drafters that always draft, and checkpoints with an MTP layer that transformers' parts run."""

import copy
import random

import torch
from msgspec.structs import replace

from launcher.worker.stepper import make_core
from server.engine.speculation.core import SpeculativeCore
from server.engine.speculation.estimates import StepCost
from tests.support import engine
from tests.support.editing import edit_tensors

BIAS = {str(token): 12 for token in (64, 65, 66)}
BODIES = [
    {"temperature": 0},
    {"temperature": 1, "seed": 5, "logprobs": 2, "frequency_penalty": 0.01},
    {"temperature": 1, "seed": 6, "stop": ["abcab", "cccc"], "n": 2},
    {"temperature": 1, "seed": 7, "regex": "(ab|c){40}"},
]

MOST = 5
CONFIG = {"draft_tokens": MOST, "cuda_graph_max_bs": 64}


class Oracle:
    """Knows each request's output, and spoils a token of it now and then."""

    def __init__(self, requests, outputs, wrong=0.35):
        pairs = zip(requests, outputs, strict=True)
        self.truth = {r.id: r.prompt + [each.token for each in own] for r, own in pairs}
        self.random, self.wrong = random.Random(0), wrong

    def plan(self, load):
        return [self.random.randint(0, MOST) for _ in load.sequences]

    def draft(self, load, lengths):
        drafts = []
        for sequence, length in zip(load.sequences, lengths, strict=True):
            right = self.truth[sequence.request.id][len(sequence.tokens) :] + [7] * MOST
            spoiled = (self.random.random() < self.wrong for _ in range(length))
            drafts.append([(t + s) % 270 for t, s in zip(right, spoiled, strict=False)])
        return drafts

    def learn(self, sequence, drafted, accepted):
        assert 0 <= accepted <= drafted

    def flush(self):
        pass


def core_with(loaded, drafter, **options):
    scheduler, runner = engine.scheduler_for(loaded, **options), loaded.runner
    ahead = runner.is_asynchronous
    return SpeculativeCore(scheduler, runner, drafter, run_ahead=ahead, max_rows=64)


def eager_core(loaded, **options):
    """With the model's own drafter, which then drafts all that it can. It lists its drafts."""
    config = replace(
        engine.CONFIG, **CONFIG, chunked_prefill_size=options.get("chunked_prefill_size", 256)
    )
    scheduler = engine.scheduler_for(loaded, **options)
    core = make_core(loaded, config, scheduler, loaded.runner)
    drafter, core.drafts = core._drafter, []
    plan, draft = drafter.plan, drafter.draft
    if loaded.speculation.draft:
        drafter._pacer.plan = lambda load, candidates: [
            candidate.max_tokens for candidate in candidates
        ]

    def free_rows(load):
        cost = StepCost(10**4, 1.0)
        return plan(load._replace(cost=cost, min_gain=1))

    def listed(load, lengths):
        drafts = draft(load, lengths)
        core.drafts += [
            (list(s.tokens), list(d)) for s, d in zip(load.sequences, drafts, strict=True) if d
        ]
        return drafts

    drafter.plan, drafter.draft = free_rows, listed
    return core


def said(outputs):
    return [[(each.token, each.finish, each.logprobs) for each in own] for own in outputs]


def tokens(outputs):
    return [[each.token for each in own] for own in outputs]


def assert_same_with_drafts(loaded, requests, view=said, **options):
    expected = engine.generate(loaded, *requests, **options)
    core = core_with(loaded, Oracle(requests, expected), **options)
    assert view(engine.run(core, requests)) == view(expected)
    stats = core.stats()
    assert 0 < stats.drafts.accepted < stats.drafts.drafted
    assert stats.kv_tokens_used == 0
    return core


@torch.no_grad()
def greedy(model, known, count):
    known = list(known)
    for _ in range(count):
        known.append(int(model(torch.tensor([known])).logits[0, -1].argmax()))
    return known[-count:]


def mixed_requests(first=0, **common):
    ways = [
        {},
        {"temperature": 1, "seed": 1},
        {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "seed": 2, "logprobs": 3},
        {"frequency_penalty": 0.7, "presence_penalty": 0.4, "logprobs": 2},
        {"temperature": 1, "seed": 3, "repetition_penalty": 1.6, "logit_bias": ((9, 3.0),)},
        {"temperature": 1, "seed": 4, "stop_token_ids": tuple(range(40)), "min_new_tokens": 21},
        {"max_new_tokens": 3, "prompt_logprobs_from": 1},
    ]
    return [
        engine.request(first + n, range(n, 7 * n + 2), **{"max_new_tokens": 45} | way | common)
        for n, way in enumerate(ways)
    ]


class ReferenceMtp(torch.nn.Module):
    """Qwen's MTP layer, of transformers' own layer and norms. transformers has no class for it."""

    def __init__(self, model, seed=0):
        super().__init__()
        trunk, size = copy.deepcopy(model.model), model.config.hidden_size
        full = model.config.layer_types.index("full_attention")
        self.layers, self.norm = torch.nn.ModuleList([trunk.layers[full]]), trunk.norm
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (
            copy.deepcopy(self.norm) for _ in "ab"
        )
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            parameter.data.normal_(0, 0.15, generator=generator)

    def save(self, folder, index=0):
        with edit_tensors(folder) as tensors:
            for name, tensor in self.state_dict().items():
                tensors["mtp." + name.replace("layers.0.", f"layers.{index}.")] = tensor.clone()

    @torch.no_grad()
    def draft(self, model, tokens, count):
        tokens = list(tokens)
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(count):
            embedded = model.model.embed_tokens(torch.tensor([tokens[1:]]))
            both = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
            x, size = self.fc(torch.cat(both, 2)), len(tokens) - 1
            positions = torch.arange(size)[None]
            is_3d = "qwen3_5" in model.config.model_type
            turns = model.model.rotary_emb(x, positions.expand(3, 1, -1) if is_3d else positions)
            mask = torch.full((1, 1, size, size), -torch.inf).triu(1)
            x = self.layers[0](x, position_embeddings=turns, attention_mask=mask)
            hidden = torch.cat((hidden, self.norm(x[:, -1:])), 1)
            tokens.append(int(model.lm_head(hidden[0, -1]).argmax()))
        return tokens[-count:]


def answers(server):
    common = {"prompt": "abcabc", "max_tokens": 90, "logit_bias": BIAS}
    replies = [server.http.post("/v1/completions", json=common | body) for body in BODIES]
    return [
        (each.raise_for_status().json()["choices"], each.json()["usage"]["completion_tokens"])
        for each in replies
    ]
