"""Log-probabilities, computed on the device and listed once they have been read back."""

from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

from torch import Tensor

from server.core.protocol import TokenLogprobs
from server.engine.transfer import ReadBack, Upload

# Takes rows of log-probabilities, and each row's own token.
Score = Callable[[Tensor, Tensor], Callable[[], list[TokenLogprobs]]]


class Scoring(NamedTuple):
    """What a request wants at each position, beside its own token's log-probability."""

    alternatives: int  # how many of the likeliest tokens
    named: tuple[int, ...]  # these tokens follow them


def stage_scores(wanted: list[Scoring], upload: Upload, read_back: ReadBack) -> Score:
    """`wanted` has an entry for each row, or one for all."""
    span, named = max(len(each.named) for each in wanted), None
    if span:
        named = upload.ints([t for each in wanted for t in (*each.named, *[0] * span)[:span]])

    def score(logprobs: Tensor, tokens: Tensor) -> Callable[[], list[TokenLogprobs]]:
        width = min(max(each.alternatives for each in wanted), logprobs.shape[1])
        top = logprobs.topk(width)
        # A row that is not finite has the token -1.
        chosen = read_back.add(logprobs.gather(1, tokens.long().clamp(min=0)[:, None]))
        top_values, top_ids = read_back.add(top.values), read_back.add(top.indices.int())
        named_values: Callable[[], list[float]] = list
        if named:
            ids = named().long().view(-1, span).expand(len(logprobs), -1)
            named_values = read_back.add(logprobs.gather(1, ids))

        def entries() -> list[TokenLogprobs]:
            pairs, values = list(zip(top_values(), top_ids(), strict=True)), named_values()
            scores = []
            for row, (logprob, (count, ids)) in enumerate(zip(chosen(), cycle(wanted))):
                own = pairs[row * width : row * width + min(count, width)]
                own += zip(values[row * span : row * span + len(ids)], ids, strict=True)
                scores.append(TokenLogprobs(logprob, own))
            return scores

        return entries

    return score
