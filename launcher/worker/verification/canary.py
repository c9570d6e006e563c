"""The canary: a short prompt that meets every dense weight, run without a graph and through each.

No distance between logits tells stale weights from noise: sums in another order can move one
token's logits further than a fine-tune does. So staleness is left to checks that have no tolerance.
A placeholder gives NaN, and identity covers each address that a graph holds.
"""

import torch
from torch import Tensor

from server.core.forward_batch import ForwardBatch
from server.engine.batch import CANARY_PAGE, CANARY_STATE, Row, StateSlots
from server.engine.graphs import DecodeGraphs
from server.engine.network import Network
from server.engine.runner import build_forward_batch
from server.errors import LaunchError

_COMPARED_LAYERS = 2  # the second one's keys and values depend on every kernel of the first


class Canary:
    def __init__(self, network: Network, tokens: int) -> None:
        self._network = network
        # Spread over the vocabulary, so that each rank's share of the embedding is read.
        vocab_size = network.model.config.vocab_size
        self._prompt = [(2 * i + 1) * vocab_size // (2 * tokens) for i in range(tokens)]
        self._logits: Tensor | None = None  # after each token
        # The layers up to the first one with keys and values, and that one.
        self._depth = min(set(range(len(network.caches))) - network.recurrent_layers) + 1

    @property
    def graphs(self) -> DecodeGraphs | None:
        return self._network.graphs

    def warm_up(self) -> None:
        """The first layers bring in every kernel, unless a later one has experts or a window."""
        for batch in self._eager_steps():
            self._network.model(batch, self._network.caches[: self._depth])

    def run(self) -> bool:
        """Without a graph. Returns whether the logits are finite."""
        logits = torch.cat([self._network.forward(batch) for batch in self._eager_steps()])
        self._logits = logits[-len(self._prompt) :]
        return bool(logits.sum().isfinite())

    def check_graph(self, size: int) -> None:
        """After `run`: its tokens again, last first, each as a row that writes its own KV slot.

        Noise moves a few tokens far and a fault moves them all, so one that agrees is enough.
        """
        graphs, expected = self.graphs, self._logits
        assert graphs is not None and expected is not None
        for stop in range(len(self._prompt), 0, -size):
            start = max(stop - size, 0)
            logits = graphs.run(self._batch([(i, i + 1) for i in range(start, stop)]), size)
            is_finite = bool(logits.sum().isfinite())
            agrees = _any_row_agrees(logits, expected[start:stop], graphs.tolerance)
            logits.fill_(torch.nan)  # or a graph that writes nothing would pass on these
            if not is_finite:
                raise _failed(size, "logits that are not finite, as stale weights would")
            if agrees:
                return
        raise _failed(size, "other logits than the model does")

    def _eager_steps(self) -> list[ForwardBatch]:
        """A prefill, if there is more than one token, and then a decode.

        A slot of recurrent state for each token would be dear. So such a model decodes every token
        again, from the one state that the prefill left, and the graphs are held to that.
        """
        last = len(self._prompt) - 1
        decoded = range(0 if self._network.recurrent_layers else last, last + 1)
        decode = self._batch([(i, i + 1) for i in decoded])
        state = StateSlots(writes=((last - 1, CANARY_STATE),))
        prefill = Row(self._prompt[:last], 0, [CANARY_PAGE], state=state)
        return [build_forward_batch([prefill], self._network.device), decode] if last else [decode]

    def _batch(self, spans: list[tuple[int, int]]) -> ForwardBatch:
        state = StateSlots(CANARY_STATE) if len(self._prompt) > 1 else StateSlots()
        rows = [Row(self._prompt[a:b], a, [CANARY_PAGE], state=state) for a, b in spans]
        return build_forward_batch(rows, self._network.device)


class OnePassCanary(Canary):
    """For a graph that replays an eager step's very calls, where a pass over the weights is dear.

    The token meets every weight through the graph alone. The eager step then runs only the first
    layers, and must store the same bits. Whatever looks wrong gets the whole comparison.
    """

    def warm_up(self) -> None:
        """These kernels need no compiling, so no further layer is worth its weights' pages."""
        self._network.model(self._batch([(0, 1)]), self._network.caches[:1])

    def run(self) -> bool:
        graphs, self._logits = self.graphs, None
        assert graphs is not None
        self._stored().zero_()
        logits = graphs.run(self._batch([(0, 1)]), graphs.sizes[0])
        low, high = torch.aminmax(logits)
        logits.fill_(torch.nan)
        return bool(-torch.inf < low < high < torch.inf) or super().run()

    def check_graph(self, size: int) -> None:
        if self._logits is not None:
            super().check_graph(size)
            return
        from_graph = self._stored().clone()
        self._stored().zero_()
        self._network.model(self._batch([(0, 1)]), self._network.caches[: self._compared])
        if not torch.equal(self._stored(), from_graph):
            raise _failed(size, "other keys and values than the model does")

    @property
    def _compared(self) -> int:
        return max(_COMPARED_LAYERS, self._depth)

    def _stored(self) -> Tensor:
        paged = set(range(self._compared)) - self._network.recurrent_layers
        return self._network.pages[: len(paged), CANARY_PAGE]


def choose_canary(network: Network, tokens: int) -> Canary:
    graphs = network.graphs
    is_exact = graphs is not None and not graphs.tolerance and len(graphs.sizes) == 1
    saves_time = tokens == 1 and len(network.caches) > _COMPARED_LAYERS
    return (OnePassCanary if is_exact and saves_time else Canary)(network, tokens)


def _any_row_agrees(logits: Tensor, expected: Tensor, tolerance: float) -> bool:
    if not tolerance:
        return torch.equal(logits, expected)
    return bool(((logits - expected).std(1) <= tolerance * expected.std(1)).any())


def _failed(size: int, what: str) -> LaunchError:
    return LaunchError(
        f"The canary failed: the graph for batch size {size} gives {what}. This is a bug in "
        "launch-server; please report it. --disable-cuda-graph avoids it."
    )
