"""Reads vLLM's `classifier_from_token`, which makes a reranker of a language model.

vLLM builds a classifier's head from two rows of the model's own head. The probability of the
second token against the first is the same score, so the head is loaded as it is.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from server.core.config import PoolingTask
from server.errors import LaunchError
from server.files import parse

_METHOD = "from_2_way_softmax"


class _Keys(Struct):
    classifier_from_token: list[str] | None = None
    method: str | None = None


def read_answer_task(content: Mapping[str, Any], path: Path) -> PoolingTask:
    keys = parse(dict(content), _Keys, path)
    tokens = keys.classifier_from_token or []
    if keys.method not in (None, _METHOD):
        raise LaunchError(
            f"{path} has the method {keys.method!r} for classifier_from_token, which is not "
            f"supported. Use a reranker that compares two tokens ({_METHOD})."
        )
    if len(tokens) != 2 or tokens[0] == tokens[1]:
        raise LaunchError(
            f"{path} has {tokens} as classifier_from_token. Give two different tokens, the one "
            'for an irrelevant document first, as in ["no", "yes"].'
        )
    no, yes = tokens
    return PoolingTask(kind="rerank", answers=(yes, no), follows_vllm=True)
