"""Comparisons of the engine's log-probabilities, in the test's process, with transformers'."""

import torch

from tests.support import engine
from tests.support.engine import logprobs
from tests.support.models import reference_logprobs

LONG_PROMPT = torch.randint(270, (600,), generator=torch.Generator().manual_seed(0)).tolist()
SHORT_PROMPT = LONG_PROMPT[:24]


def assert_folder_matches(folder, model, tokens=SHORT_PROMPT, **settings):
    expected = reference_logprobs(model, tokens)
    torch.testing.assert_close(logprobs(folder, tokens, **settings), expected, atol=1e-3, rtol=0)


def random_tokens(count, vocab=256):
    return torch.randint(vocab, (count,), generator=torch.Generator().manual_seed(1)).tolist()


def scored(loaded, prompt, new_tokens):
    """Return the whole sequence, and the log-probability of each token after the first."""
    request = engine.request(0, prompt, prompt_logprobs_from=1, max_new_tokens=new_tokens)
    (outputs,) = engine.generate(loaded, request)
    entries = list(outputs[0].prompt_logprobs) + [output.logprobs for output in outputs]
    return prompt + [o.token for o in outputs], torch.tensor([e.logprob for e in entries])


def reference(model, tokens):
    return reference_logprobs(model, tokens)[torch.arange(len(tokens) - 1), tokens[1:]]


def assert_loaded_matches(loaded, model, tokens=40):
    tokens, ours = scored(loaded, random_tokens(tokens), 4)
    torch.testing.assert_close(ours, reference(model, tokens), atol=1e-3, rtol=0)
