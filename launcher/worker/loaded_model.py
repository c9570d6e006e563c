"""A model in a rank's memory. The worker calls its methods for the phases of a load."""

from collections.abc import Callable, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from launcher.checkpoint.plan import DRAFT_MODEL, LoadPlan, LoraCapacity
from launcher.ipc.messages import Allocation, Deferred, FileMapping, RankConfig
from launcher.worker import kv_pool
from launcher.worker.verification import verify
from launcher.worker.verification.canary import choose_canary
from launcher.worker.verification.manifest import Manifest
from launcher.worker.weights.commit import OnProgress, Transfer, transfers
from launcher.worker.weights.mapped_files import MappedFiles
from launcher.worker.weights.open_files import OpenFiles
from launcher.worker.weights.readers import Reader, open_reader, open_stream_reader
from launcher.worker.weights.storage import (
    Storage,
    check_fits,
    choose_offloaded,
    lay_out,
    target_parameters,
)
from server.core.buffer import INTEGERS
from server.core.device import Compiled, Device
from server.engine.graphs import DecodeGraphs
from server.engine.runner import ModelRunner
from server.layers.parameters import Parameter
from server.layers.quantization.registry import quant_method
from server.layers.weights import Weights
from server.models.decoder import Decoder

if TYPE_CHECKING:
    from launcher.worker.speculation import Speculation
    from launcher.worker.tower import LoadedTower
    from server.layers.lora.slots import AdapterSlotShape
    from server.models.vision import VisionTower

_LOADED_TOWER = "launcher.worker.tower:LoadedTower"
_MIN_COPY_RATE = 250e6  # bytes a second; a virtual machine may fill new memory at only 500e6


def resident_bytes(
    plan: LoadPlan,
    layout: list[Parameter],
    config: RankConfig,
    device: Device,
    lora: LoraCapacity | None,
) -> int:
    """Compute the device memory of the weights, the vision tower and the adapter slots."""
    offloaded = choose_offloaded(layout, config.offload_bytes)
    weights = sum(parameter.nbytes for parameter in layout if parameter.name not in offloaded)
    if plan.tower is not None:
        weights += sum(parameter.nbytes for parameter in lay_out(plan.tower, device))
    return weights + (0 if lora is None else _adapter_slot_shape(plan, lora, device).nbytes())


def _adapter_slot_shape(plan: LoadPlan, lora: LoraCapacity, device: Device) -> "AdapterSlotShape":
    from launcher.worker.adapters import adapter_slot_shape

    return adapter_slot_shape(plan, lora, device)


class LoadedModel:
    """The constructor is the `allocate` phase. `capture` and `commit` may then run concurrently.

    No weight moves after the constructor: graphs hold the addresses, and every commit writes in
    place. The model may serve once `check_storage` and `check_values` have passed.
    """

    def __init__(
        self,
        plan: LoadPlan,
        config: RankConfig,
        device: Device,
        *,
        mapping: FileMapping = "never",
        kv_tokens: int | None = None,
        lora: LoraCapacity | None = None,
        has_pools: bool = True,
    ) -> None:
        self._config, self._device, self._mapping = config, device, mapping
        self._plan, self._dtype = plan, plan.dtype
        self._layout = layout = lay_out(plan, device)
        quantization = quant_method(plan.quantization, layout)
        target_layout = target_parameters(layout)
        notes = quantization.summarize(target_layout, required=config.require_quantization)
        if kv_tokens is None:
            resident = resident_bytes(plan, layout, config, device, lora)
            # Nodes allocate independently, so they run no collective here, and agree later.
            is_one_node = config.node is None
            kv_tokens = kv_pool.size_pool(plan, config, resident, device, across_ranks=is_one_node)
        context = kv_pool.fit_context(plan, config, kv_tokens)
        self.state_slots = slots = kv_pool.PoolSizes(plan, config).state_slots(kv_tokens)
        if slots:
            notes.append(f"Recurrent state: {slots} slots, for running requests and prefixes")
        if config.draft_tokens and plan.config.head != "tokens":
            notes.append("No speculation for this model, since it generates no tokens")
        self.allocation = Allocation(context, kv_tokens, notes)

        self.mapped = MappedFiles(plan.files, layout if mapping != "never" else (), device.ops)
        offloaded = choose_offloaded(layout, config.offload_bytes)
        self.storage = storage = Storage(layout, device, self.mapped.blocks, offloaded)
        self._kernels = kernels = device.kernels(plan.dtype)
        weights = Weights(storage.resident, storage.offloaded, quantization, device, kernels)
        if lora is not None:
            adapter_slots = _adapter_slot_shape(plan, lora, device).allocate(device, kernels)
            weights = weights._replace(lora=adapter_slots)
        self._weights = weights
        self.tower: LoadedTower | None = None
        if plan.tower is not None:
            self.tower = resolve_name(_LOADED_TOWER)(plan.tower, config, device)
        self._build_runners(has_pools=has_pools)
        self._uploader = device.uploader(config.commit_threads)
        self._holds_placeholders = True
        self._written: list[Transfer] = []  # from files
        self._has_received = False  # from a trainer, since the last commit from files
        self._reader: Reader | None = None  # open while the checks may still need the files

    @property
    def vision_tower(self) -> "VisionTower | None":
        """The front submits no image until this has been committed and verified."""
        return self.tower.model if self.tower else None

    def replace_pools(self, *, has_pools: bool) -> None:
        """Free the pools and the graphs, and keep the weights. `capture` must follow."""
        for name in ("runner", "speculation", "_canaries", "_manifest"):
            vars(self).pop(name, None)  # An earlier call may have run out of memory half way.
        self._device.release_memory()
        self._build_runners(has_pools=has_pools)

    def _build_runners(self, *, has_pools: bool) -> None:
        """Without pools, a runner has no graphs, and room only for the canary."""
        plan, config, device, weights = self._plan, self._config, self._device, self._weights
        context = self.allocation.context_length
        kv_tokens, slots = (self.allocation.kv_tokens, self.state_slots) if has_pools else (0, 0)
        self.runner = ModelRunner(
            Decoder(spec := plan.spec(device.group.rank), weights),
            kv_pool.allocate_pool(spec, plan.dtype, kv_tokens, device),
            kv_pool.allocate_states(spec, slots, device),
            device,
            max_running_requests=config.max_running_requests,
            context_length=context,
        )
        self.speculation: Speculation | None = None
        if plan.draft or config.draft_tokens:
            from launcher.worker.speculation import set_up_speculation as set_up

            self.speculation = set_up(self.runner, plan, self._layout, weights, config, kv_tokens)
        runners, generates = self.runner.all_runners, plan.config.head == "tokens"
        if has_pools and generates and config.cuda_graph_max_bs and (recorder := device.recorder()):
            for runner in runners:
                runner.graphs = DecodeGraphs(runner, recorder, config.cuda_graph_max_bs, context)
        # An MTP layer's canary reads the outputs of the target model's, so the order matters.
        self._canaries = [choose_canary(runner, device.canary_tokens) for runner in runners]
        self._manifest: Manifest | None = None

    @property
    def deferred(self) -> Deferred | None:
        """The phase that was postponed to be ready sooner, if it has not finished."""
        if self.mapped.is_attached:
            return "detach"
        is_missing = any(canary.graphs and canary.graphs.missing for canary in self._canaries)
        return "capture_rest" if is_missing else None

    def warm_up(self) -> None:
        """Launch every kernel that serving can need."""
        for canary in self._canaries:
            canary.warm_up()
        if self.runner.sampler is not None:
            self.runner.sampler.warm_up()

    def capture(self, *, defer: bool = False) -> Compiled:
        """Warm up and capture the graphs, and return what had to be compiled.

        With `defer`, capture only the graphs that serving needs.
        """
        compiled = self._device.load_kernels(self.warm_up)
        if self._device.row_ranges and self.runner.sampler is not None:
            self.runner.sampler.warm_up()  # Its kernels were only loaded, and no canary runs them.
        for graphs in (canary.graphs for canary in self._canaries if canary.graphs):
            # Any batch can be padded up to the largest graph.
            needed = (graphs.sizes[0], graphs.sizes[-1]) if defer else graphs.sizes
            for size in dict.fromkeys(needed):
                graphs.capture(size)
        self._manifest = Manifest(self.runner)
        return compiled

    def commit(self, plan: LoadPlan, report: OnProgress, *, plain_reads: bool = False) -> None:
        """Write the weights. The first commit maps what it can, and an update copies in place."""
        is_first, self._holds_placeholders = self._holds_placeholders, False
        if not is_first:
            self._layout = self.layout_of_update(plan)
            list(self.mapped.detach())
        reader, self._reader = self._open_readers(plan, plain_reads)
        files = reader.files
        mapped = self.mapped.blocks if is_first and not plan.stream and self._attach(files) else {}
        everything = list(transfers(self._layout, self.mapped.blocks))
        self._written = [transfer for transfer in everything if transfer.parameter in mapped]
        work = [transfer for transfer in everything if transfer.parameter not in mapped]
        copy, threads = partial(self._copy, reader), self._config.commit_threads
        self._written += reader.run(copy, work, threads, report)
        self._uploader.wait()
        files.check_unchanged()
        self._has_received = False

    def commit_tower(self, plan: LoadPlan, threads: int, report: OnProgress) -> None:
        assert self.tower is not None
        self.tower.commit(plan, self._uploader, threads, report)

    def commit_received(self, reader: Reader, work: list[Transfer], report: OnProgress) -> None:
        """Write some of the weights from a trainer's tensors, and check their content at once."""
        list(self.detach())
        self._holds_placeholders, self._has_received = False, True
        reader.run(partial(self._copy_received, reader), work, self._config.commit_threads, report)
        verify.check_content(self.storage, work, reader)

    def _copy_received(self, reader: Reader, transfer: Transfer) -> None:
        """Copy without the uploader's host buffers, since the tensors may be on the GPU already."""
        reader.read(transfer, self.storage.target(transfer))

    def check_storage(self) -> None:
        """Check identity and coverage, and scan the weights that the canary does not read."""
        assert self._manifest is not None
        self._manifest.check(self.runner)
        if self._has_received:  # The front tracks those, and each was scanned as it came.
            return
        verify.check_coverage(self.storage, self._written)
        # Scan in the order of commit, so that with mapped files the scan keeps pace with the disk.
        if names := {parameter.name for parameter in filter(self._needs_scan, self._layout)}:
            self._scan([transfer for transfer in self._written if transfer.parameter in names])

    def check_values(self, after_collectives: Callable[[], None] = lambda: None) -> bool:
        """Run the canary and the content check.

        Return False if the logits are not finite although this rank's weights are.
        """
        finite = True
        for canary in self._canaries:
            finite = finite and canary.run()
            for size in canary.graphs.captured if finite and canary.graphs else ():
                canary.check_graph(size)
        after_collectives()
        if self._reader is not None:
            verify.check_content(self.storage, self._written, self._reader)
        if not finite:
            self._scan(self._written)
        if self._mapping == "if_leased" and self.mapped.writer_is_waiting():
            list(self.mapped.detach())  # the lease that blocks the writer may expire soon
        self.mapped.check_unchanged()
        if not self.mapped.is_attached:
            self._reader = None
        return finite

    def capture_next(self) -> None:
        """Capture and verify one of the graphs that `capture` deferred."""
        canary = next(c for c in self._canaries if c.graphs and c.graphs.missing)
        assert canary.graphs is not None and self._manifest is not None
        canary.graphs.capture(size := canary.graphs.missing[0])
        self._manifest.check(self.runner)
        canary.check_graph(size)

    def detach(self) -> Iterator[int]:
        """Copy the mapped weights and release their files, as `MappedFiles.detach` does."""
        yield from self.mapped.detach()
        self._reader = None

    def layout_of_update(self, plan: LoadPlan, *, is_partial: bool = False) -> list[Parameter]:
        """Lay out another checkpoint's plan, and refuse it if it does not fit this storage."""
        layout = lay_out(plan, self._device)
        check_fits(layout, self._layout, is_partial=is_partial)
        return layout

    def _open_readers(self, plan: LoadPlan, plain_reads: bool) -> tuple[Reader, Reader]:
        """Open one reader for commit, and one for the checks."""
        ops = self._device.ops
        if plan.stream:
            return (reader := open_stream_reader(plan, self._layout, ops)), reader
        files, seed = OpenFiles(plan.files), self._config.seed or 0
        plain = plain_reads or not (self._config.use_mmap or plan.format == "fastsafetensors")
        checker = open_reader(plan, files, ops, plain=True, seed=seed)
        return open_reader(plan, files, ops, plain=plain, seed=seed), checker

    def _copy(self, reader: Reader, transfer: Transfer) -> None:
        self._uploader.upload(partial(reader.read, transfer), self.storage.target(transfer))

    def _attach(self, files: OpenFiles) -> bool:
        if not self.mapped.blocks:
            return False
        grace = files.take_leases()
        if self._mapping == "if_leased" and self.mapped.nbytes > grace * _MIN_COPY_RATE:
            files.end_leases()
            return False
        self.mapped.attach(files)
        return True

    def _needs_scan(self, parameter: Parameter) -> bool:
        """Return True if the parameter could hold a bad value that the canary would not read."""
        if parameter.dtype in INTEGERS:  # every packed value is valid, but not every index
            return bool(parameter.pieces[0].bound)
        if parameter.kind == "experts":  # the canary reads few of these
            blocks = self.storage.blocks[parameter.name]
            return parameter.dtype != self._dtype or not all(map(self._kernels.is_finite, blocks))
        if parameter.name.startswith(DRAFT_MODEL):  # a draft's canary stops short of its head
            return parameter.name.removeprefix(DRAFT_MODEL).startswith(("embed.", "head."))
        # The canary reads one row of an untied embedding.
        return parameter.name == "embed.weight" and not self.runner.model.config.tied_head

    def _scan(self, written: list[Transfer]) -> None:
        if self._reader is not None:
            for transfer in written:
                verify.check_finite(transfer, self.storage.target(transfer), self._reader)
