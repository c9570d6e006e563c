"""The canary: a short prompt that reads every dense weight, run eagerly and through each graph.

Comparing logits cannot detect stale weights, because summing in another order can change a token's
logits more than a fine-tune does. Exact checks detect those instead: a placeholder gives NaN, and
the identity check covers each address in a graph.
"""

from collections.abc import Iterable
from math import inf, nan

from server.core.buffer import Buffer, dtype_name
from server.core.config import PAGE_SIZE
from server.core.forward_batch import ForwardBatch
from server.engine.batch import CANARY_PAGE, CANARY_STATE, Row, StateSlots
from server.engine.graphs import BaseRunner, DecodeGraphs
from server.engine.inputs import build_forward_batch
from server.errors import LaunchError

_COMPARED_LAYERS = 2  # the second one's keys and values depend on every kernel of the first
_NOT_FINITE = "logits that are not finite, as stale weights would"


class Canary:
    def __init__(self, runner: BaseRunner, tokens: int) -> None:
        self._runner, self._ops = runner, runner.device.ops
        # Spread over the vocabulary, so that each rank's share of the embedding is read.
        vocab_size = runner.model.config.vocab_size
        self._prompt = [(2 * i + 1) * vocab_size // (2 * tokens) for i in range(tokens)]
        self._logits: Buffer | None = None  # after each token
        # The number of layers up to and including the first with a KV cache.
        self._depth = min(set(range(len(runner.caches))) - runner.recurrent_layers) + 1

    @property
    def graphs(self) -> DecodeGraphs | None:
        return self._runner.graphs

    def warm_up(self) -> None:
        """Launch the kernels: in all layers if they have variants, or else in the first few."""
        wide_steps = self._wide_steps()
        for batch in (*wide_steps, *self._eager_steps()):
            if wide_steps:
                self._runner.warm_up(batch)
            else:
                self._runner.model(batch, self._runner.caches[: self._depth])

    def run(self) -> bool:
        """Run the prompt eagerly, and return True if the logits are finite."""
        # The wide steps go first, so that the graphs read the keys and values of the plain one.
        wide_outputs = [self._runner.run_eagerly(batch) for batch in self._wide_steps()]
        outputs = [self._runner.run_eagerly(batch) for batch in self._eager_steps()]
        decoded, tokens = outputs[-1], len(self._prompt)
        logits = self._runner.device.zeros((tokens, decoded.shape[1]), dtype_name(decoded))
        logits[: len(outputs[0])].copy_(outputs[0])
        logits[-len(decoded) :].copy_(decoded)
        self._logits = logits
        if not all(map(self._ops.is_finite, outputs)):
            return False
        for output in wide_outputs:
            if not self._ops.is_finite(output):
                raise _wide_step_failed(len(output), _NOT_FINITE)
            if not self._runner.device.agrees(output[-len(outputs[0]) :], outputs[0]):
                raise _wide_step_failed(len(output), "other logits than a smaller one")
        return True

    def check_graph(self, size: int) -> None:
        """Decode the prompt's tokens through a graph, last first, and compare with `run`.

        Each row writes its own KV slot. Noise moves a few tokens far, but a fault moves them all,
        so one token that agrees is enough.
        """
        graphs, expected = self.graphs, self._logits
        assert graphs is not None and expected is not None
        for stop in range(len(self._prompt), 0, -size):
            start = max(stop - size, 0)
            logits = graphs.run(self._decode(range(start, stop)), size)
            is_finite = self._ops.is_finite(logits)
            agrees = self._runner.device.agrees(logits, expected[start:stop])
            logits.fill_(nan)  # otherwise a graph that writes nothing could pass on these
            if not is_finite:
                raise _failed(size, _NOT_FINITE)
            if agrees:
                return
        raise _failed(size, "other logits than the model does")

    def _eager_steps(self) -> list[ForwardBatch]:
        """Build a prefill, if the prompt has more than one token, and then a decode.

        A state slot for each token would be expensive. So a recurrent model decodes every token
        again from the one state that the prefill left, and its graphs are compared with that.
        """
        last = len(self._prompt) - 1
        decoded = range(0 if self._runner.recurrent_layers else last, last + 1)
        decode = self._decode(decoded)
        state = StateSlots(writes=((last - 1, CANARY_STATE),))
        prefill = Row(self._prompt[:last], 0, [CANARY_PAGE], state=state)
        return [build_forward_batch([prefill], self._runner.device), decode] if last else [decode]

    def _wide_steps(self) -> list[ForwardBatch]:
        """Build a step just above each of the device's `row_ranges`, from copies of the prefill."""
        device, tokens = self._runner.device, self._prompt[:-1]
        row = Row(tokens, 0, [CANARY_PAGE])
        copies = (rows // len(tokens) + 1 for rows in device.row_ranges)
        return [build_forward_batch([row] * count, device) for count in copies]

    def _decode(self, positions: Iterable[int]) -> ForwardBatch:
        state = StateSlots(CANARY_STATE) if len(self._prompt) > 1 else StateSlots()
        rows = [Row([self._prompt[at]], at, [CANARY_PAGE], state=state) for at in positions]
        return build_forward_batch(rows, self._runner.device)


class OnePassCanary(Canary):
    """Saves a pass over the weights where a graph replays exactly the calls of an eager step.

    The token reads every weight through the graph alone. The eager step then runs only the first
    layers, and must store the same bits. Anything suspicious falls back to the full comparison.
    """

    def warm_up(self) -> None:
        """Run one layer. These kernels need no compiling, and more layers would read more pages."""
        self._runner.model(self._decode([0]), self._runner.caches[:1])

    def run(self) -> bool:
        graphs, self._logits = self.graphs, None
        assert graphs is not None
        self._stored_kv().fill_(0)
        logits = graphs.run(self._decode([0]), graphs.sizes[0])
        low, high = self._ops.value_range(logits)
        logits.fill_(nan)
        return -inf < low < high < inf or super().run()

    def check_graph(self, size: int) -> None:
        if self._logits is not None:
            super().check_graph(size)
            return
        from_graph = self._ops.to_bytes(self._stored_kv())
        self._stored_kv().fill_(0)
        self._runner.model(self._decode([0]), self._runner.caches[: self._compared])
        if self._ops.to_bytes(self._stored_kv()) != from_graph:
            raise _failed(size, "other keys and values than the model does")

    @property
    def _compared(self) -> int:
        return max(_COMPARED_LAYERS, self._depth)

    def _stored_kv(self) -> Buffer:
        paged = set(range(self._compared)) - self._runner.recurrent_layers
        first_slot = CANARY_PAGE * PAGE_SIZE
        return self._runner.kv_pool[: len(paged), first_slot : first_slot + PAGE_SIZE]


def choose_canary(runner: BaseRunner, tokens: int) -> Canary:
    graphs = runner.graphs
    is_exact = graphs is not None and graphs.is_exact and len(graphs.sizes) == 1
    saves_time = tokens == 1 and len(runner.caches) > _COMPARED_LAYERS
    return (OnePassCanary if is_exact and saves_time else Canary)(runner, tokens)


def _wide_step_failed(tokens: int, what: str) -> LaunchError:
    return LaunchError(
        f"The canary failed: a step of {tokens} tokens gives {what}. This is a bug in "
        "launch-server; please report it. --attention-backend torch_native avoids it."
    )


def _failed(size: int, what: str) -> LaunchError:
    return LaunchError(
        f"The canary failed: the graph for batch size {size} gives {what}. This is a bug in "
        "launch-server; please report it. --disable-cuda-graph avoids it."
    )
