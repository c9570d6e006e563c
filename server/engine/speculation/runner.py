"""Runs a batch through the draft model. Every rank picks the same tokens, so none is sent."""

from collections.abc import Mapping
from itertools import accumulate

from torch import Tensor

from server.core.device import Device
from server.core.forward_batch import ForwardBatch
from server.engine.batch import RowResult, SchedulerOutput
from server.engine.core import Launched
from server.engine.inputs import RequestTable
from server.engine.network import Network
from server.engine.transfer import ReadBack, Upload
from server.models.decoder import Decoder
from server.models.mtp import MtpLayer


class DraftRunner(Network):
    def __init__(
        self,
        model: Decoder,
        kv_pool: Tensor,
        states: Mapping[int, Tensor],
        device: Device,
        table: RequestTable,
    ) -> None:
        """Its pool has the same pages as the served model's, whose `table` it shares."""
        super().__init__(model, kv_pool, states)
        self._device, self._table = device, table

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Hidden states. Few rows need the head, which is most of an MTP layer's work."""
        return self.model(batch, self.caches)

    def launch(self, batch: SchedulerOutput) -> Launched:
        """Each pick stays on the device too, for the next batch's `IN_FLIGHT` rows."""
        rows, model, upload, read_back = batch.rows, self.model, Upload(), ReadBack()
        inputs = self._table.stage(batch, upload)
        ends = accumulate(len(row.tokens) for row in rows)
        picking = [(row, end) for row, end in zip(rows, ends, strict=True) if row.uniform]
        places = upload.ints([end - 1 for _, end in picking])
        indices = upload.ints([row.index for row, _ in picking])
        following = [(row.index, row.position + len(row.tokens)) for row, _ in picking]
        next_slots = upload.ints([self._table.slot(*each) for each in following])
        upload.send(self._device.upload)

        graphs = self.graphs
        if graphs and len(rows[-1].tokens) == 1 and (size := graphs.size_for(len(rows))):
            hidden = graphs.run(inputs(), size)
        else:
            hidden = self.forward(inputs())
        if not picking:
            return list
        hidden = hidden.index_select(0, places())
        if isinstance(model, MtpLayer):
            model.model_outputs[next_slots()] = hidden.to(model.model_outputs.dtype)
        tokens = self._device.argmax(model.logits(hidden))
        self._table.keep_tokens(indices(), tokens)
        picked = read_back.add(tokens)
        read_back.start(self._device.read_back)

        def wait() -> list[RowResult]:
            """Of the rows that pick."""
            read_back.wait()
            return [RowResult(token=token) for token in picked()]

        return wait
