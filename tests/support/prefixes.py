"""Prompts that share a system prompt, and what a server says about them."""

import os
import random
from pathlib import Path

from tests.support.process import ServerProcess

FAULTS = Path(__file__).parent / "faults"
SAMPLING = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}
SYSTEM_TOKENS = 400  # 25 pages, which take two entries


def prompt(question, system=0):
    tokens = random.Random(system).choices(range(250), k=SYSTEM_TOKENS)
    return [*tokens, question, *range(20)]


def ask(engine, question, system=0, **options):
    """Return the cached tokens, and the answer with its log-probabilities."""
    tokens = prompt(question, system)
    if isinstance(engine, ServerProcess):
        body = {"input_ids": tokens, "sampling_params": SAMPLING, "return_logprob": True}
        reply = engine.http.post("/generate", json=body | options).raise_for_status().json()
    else:
        reply = engine.generate(tokens, SAMPLING, return_logprob=True, **options)
    meta = reply["meta_info"]
    return meta["cached_tokens"], [tuple(entry[:2]) for entry in meta["output_token_logprobs"]]


def entries(folder, kind="pages"):
    """List a store's files of one kind, in the order of their pages."""
    return sorted(folder.rglob(f"{kind}-*"), key=lambda path: int(path.name.split("-")[1]))


def with_faults(environment=()):
    """Put the faults on the path of a server that has these variables too."""
    environment = dict(environment)
    paths = [environment.get("PYTHONPATH"), str(FAULTS), os.environ.get("PYTHONPATH")]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
