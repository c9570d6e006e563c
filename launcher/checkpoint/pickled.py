"""A checkpoint that `torch.save` wrote. `resolve` imports this only for `pt` and `npcache`."""

import logging
from functools import partial

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.formats import npcache
from launcher.checkpoint.formats.pickle import check_archive
from launcher.checkpoint.plan import LoadPlan, StoredTensor
from launcher.tasks.progress import Progress
from server.errors import LaunchError

logger = logging.getLogger(__name__)


class PickledCheckpoint(Checkpoint):
    """Has no plan until a rank has listed its tensors, because reading a pickle needs torch.

    If an npcache conversion exists, the plan comes from its manifest instead, with no rank.
    """

    def describe(self, tensors: list[list[StoredTensor]], progress: Progress) -> None:
        tensors = self._apply_index(tensors)
        # Plan from the pickles first, so that a faulty checkpoint is refused before conversion.
        plan = self._make_plan("pt", self.files, tensors)
        if self.selection.format == "npcache":
            self._convert(tensors, progress)
        self._finish_plan(self._plan_from_headers() or plan)

    def _read_header(self, index: int) -> list[StoredTensor]:
        check_archive(self.files[index], partial(self.repository.head, self.selection.names[index]))
        return []

    def _plan_from_headers(self) -> LoadPlan | None:
        if self.selection.format != "npcache":
            return None
        if not (arrays := npcache.load(self.options.cache_dir, self.files)):
            return None
        self.converted_files = {array.file: array.sha256 for array in arrays}
        tensors = [array.tensors for array in arrays]
        return self._make_plan("npcache", list(self.converted_files), tensors)

    def _convert(self, tensors: list[list[StoredTensor]], progress: Progress) -> None:
        if self.repository.has_files_in_memory:
            logger.warning("Reading the pickled files: npcache needs them in a --download-dir")
            return
        why_unused = self._tensor_names._replace(tower=True).why_unused  # for any later start
        used = [[tensor for tensor in file if not why_unused(tensor.name)] for file in tensors]
        try:
            npcache.convert(self.options.cache_dir, self.files, used, progress)
        except OSError as error:
            cause = f"{self.options.cache_dir} cannot be written: {error.strerror or error}"
            if self.options.must_cache:
                remedy = "Give --cache-dir a writable folder with room for the model."
                raise LaunchError(f"Nothing was cached, since {cause}. {remedy}") from error
            logger.warning("Reading the pickled files, since %s", cause)
