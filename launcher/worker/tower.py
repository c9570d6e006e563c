"""A vision tower in a rank's memory. `LoadedModel` imports this only for a model that has one."""

from functools import partial
from typing import Any

from launcher.checkpoint.plan import LoadPlan
from launcher.ipc.messages import RankConfig
from launcher.worker.verification import verify
from launcher.worker.weights.commit import OnProgress, Transfer, transfers
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader, open_reader
from launcher.worker.weights.storage import Storage, check_fits, lay_out
from server.core.buffer import Buffer
from server.core.device import Device, WeightUploader
from server.errors import LaunchError
from server.layers.parameters import Parameter
from server.layers.quantization.registry import quant_method
from server.layers.weights import Weights
from server.models.vision import VisionTower


class LoadedTower:
    """Its storage is allocated with the decoder's, and is written after the model is ready.

    The weights are always copied with plain reads, and never mapped. A file that changes can
    therefore fail the tower, but not the rank that is serving text.
    """

    def __init__(self, plan: LoadPlan, config: RankConfig, device: Device) -> None:
        self._config, self._device = config, device
        self._layout = lay_out(plan, device)
        self.storage = Storage(self._layout, device, {}, frozenset())
        quantization = quant_method(plan.quantization, self._layout)
        kernels = device.kernels(plan.dtype)
        weights = Weights(self.storage.resident, {}, quantization, device, kernels)
        self.model = VisionTower(plan.config, weights)
        # The transfers of the last commit from files, and their reader, until `verify` checks them.
        self._unchecked: tuple[list[Transfer], Reader] | None = None

    def layout_of_update(self, plan: LoadPlan, *, is_partial: bool = False) -> list[Parameter]:
        """Lay out another tower's plan, and refuse it if it does not fit this storage."""
        layout = lay_out(plan, self._device)
        check_fits(layout, self._layout, is_partial=is_partial)
        return layout

    def commit(
        self, plan: LoadPlan, uploader: WeightUploader[Any], threads: int, report: OnProgress
    ) -> None:
        """Write every weight, and look for values that are not finite on the way."""
        self._unchecked = None
        work, files = list(transfers(self.layout_of_update(plan))), OpenFiles(plan.files)
        reader = open_reader(plan, files, self._device.ops, plain=True, seed=self._config.seed or 0)
        try:
            written = reader.run(partial(self._copy, reader, uploader), work, threads, report)
        finally:
            uploader.wait()
        files.check_unchanged()
        self._unchecked = written, reader

    def commit_received(self, reader: Reader, work: list[Transfer], report: OnProgress) -> None:
        """Write some of the weights from a trainer's tensors, and check their content at once."""
        self._unchecked = None  # A commit from files may have failed on another rank.
        reader.run(partial(self._copy_received, reader), work, self._config.commit_threads, report)
        verify.check_content(self.storage, work, reader)

    def verify(self) -> None:
        """Check the coverage and content of the last commit from files, and encode a tiny image."""
        unchecked, self._unchecked = self._unchecked, None
        if unchecked is not None:
            written, reader = unchecked
            verify.check_coverage(self.storage, written)
            verify.check_content(self.storage, written, reader)
        self._device.load_kernels(self.model.warm_up)
        if not self.model.check():
            raise LaunchError(
                "Every weight of the vision tower is finite, but its output is not. "
                "Try another --dtype."
            )

    def _copy_received(self, reader: Reader, transfer: Transfer) -> None:
        reader.read(transfer, self.storage.target(transfer))

    def _copy(self, reader: Reader, uploader: WeightUploader[Any], transfer: Transfer) -> None:
        uploader.upload(partial(_read_finite, reader, transfer), self.storage.target(transfer))


def _read_finite(reader: Reader, transfer: Transfer, out: Buffer) -> None:
    reader.read(transfer, out)
    verify.check_finite(transfer, out, reader)
