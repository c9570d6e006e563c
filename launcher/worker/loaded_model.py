"""A model in a rank's memory, and the phases that take it from placeholders to verified."""

from collections.abc import Callable, Iterator, Sequence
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
from launcher.worker.weights.readers import Reader, open_reader, torch_dtype
from launcher.worker.weights.storage import Storage, choose_offloaded
from server.core.device import Device
from server.engine.graphs import DecodeGraphs
from server.engine.runner import ModelRunner
from server.errors import LaunchError
from server.layers.parameters import Parameter
from server.layers.quantization import quant_method
from server.layers.weights import Weights
from server.models.decoder import Decoder

if TYPE_CHECKING:
    from server.engine.speculation.model import DraftModel

_SLOWEST_COPY = 250e6  # bytes a second; a virtual machine can fill fresh memory at only 500e6


def lay_out(plan: LoadPlan, device: Device) -> list[Parameter]:
    parameters, method = plan.ranks[device.group.rank], quant_method(plan.quantization)
    if plan.draft is None:
        return method.lay_out(parameters, device)
    own = _served(parameters)
    drafts = quant_method(plan.draft.quantization).lay_out(parameters[len(own) :], device)
    return method.lay_out(own, device) + drafts


def _served(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Those of the served checkpoint, which come first."""
    return [each for each in parameters if not each.name.startswith(DRAFT_MODEL)]


def adapter_slot_bytes(plan: LoadPlan, lora: LoraCapacity | None, device: Device) -> int:
    if lora is None:
        return 0
    from launcher.worker.adapters import slot_bytes

    return slot_bytes(plan, lora, device)


class LoadedModel:
    """Making one is the `allocate` phase. `capture` and `commit` may then run side by side."""

    def __init__(
        self,
        plan: LoadPlan,
        config: RankConfig,
        device: Device,
        *,
        mapping: FileMapping = "never",
        kv_tokens: int | None = None,
        lora: LoraCapacity | None = None,
    ) -> None:
        self._config, self._device, self._mapping = config, device, mapping
        self._dtype = plan.dtype
        self._layout = layout = lay_out(plan, device)
        quantization = quant_method(plan.quantization, layout)
        notes = quantization.summarize(_served(layout), required=config.require_quantization)
        offloaded = choose_offloaded(layout, config.offload_bytes)
        if kv_tokens is None:
            resident = sum(p.nbytes for p in layout if p.name not in offloaded)
            resident += adapter_slot_bytes(plan, lora, device)
            kv_tokens = kv_pool.size_pool(plan, config, resident, device)
        context = kv_pool.fit_context(plan, config, kv_tokens)
        self.state_slots = slots = kv_pool.PoolSizes(plan, config).state_slots(kv_tokens)
        if slots:
            notes.append(f"Recurrent state: {slots} slots, for running requests and snapshots")
        if config.draft_tokens and plan.config.head != "tokens":
            notes.append("No speculation for this model, which makes no tokens")
        self.allocation = Allocation(context, kv_tokens, notes)

        self.mapped = MappedFiles(plan.files, layout if mapping != "never" else ())
        self.storage = storage = Storage(layout, device, self.mapped.blocks, offloaded)
        self._kernels = kernels = device.kernels(torch_dtype(plan.dtype))
        weights = Weights(storage.resident, storage.offloaded, quantization, device, kernels)
        if lora is not None:
            from launcher.worker.adapters import make_slots

            weights = weights._replace(lora=make_slots(plan, lora, device, kernels))
        model = Decoder(spec := plan.spec(device.group.rank), weights)
        pool = kv_pool.allocate_pool(spec, plan.dtype, kv_tokens, device)
        states = kv_pool.allocate_states(spec, slots, device)
        self.runner = ModelRunner(
            model,
            pool,
            device,
            requests=config.max_running_requests,
            context_length=context,
            states=states,
        )
        self.draft: DraftModel | None = None
        if plan.draft:
            from launcher.worker.draft import attach_draft

            self.draft = attach_draft(self.runner, plan, layout, weights, config, kv_tokens)
        decodes = plan.config.head == "tokens"
        if decodes and config.cuda_graph_max_bs and (recorder := device.recorder()):
            for network in self.runner.networks:
                network.graphs = DecodeGraphs(
                    network.forward,
                    recorder,
                    largest=config.cuda_graph_max_bs,
                    context_length=context,
                    device=device.torch_device,
                    recurrent=bool(network.recurrent_layers),
                    has_adapters=network.model.lora is not None,
                )
        # An MTP layer's canary reads what the served model's has left, so the order matters.
        self._canaries = [choose_canary(n, device.canary_tokens) for n in self.runner.networks]
        self._uploader = device.uploader(config.commit_threads)
        self._manifest: Manifest | None = None
        self._holds_placeholders = True
        self._written: list[Transfer] = []
        self._reader: Reader | None = None  # open for as long as there is something to compare

    @property
    def deferred(self) -> Deferred | None:
        """What was put off to be ready sooner, and is still to do."""
        if self.mapped.is_attached:
            return "detach"
        is_missing = any(each.graphs and each.graphs.missing for each in self._canaries)
        return "capture_rest" if is_missing else None

    def capture(self, *, defer: bool = False) -> None:
        """Warms up and records the graphs; with `defer`, only those that serving needs."""
        for canary in self._canaries:
            canary.warm_up()
        if self.runner.sampler is not None:
            self.runner.sampler.warm_up()
        for graphs in (each.graphs for each in self._canaries if each.graphs):
            # Any batch can be padded up to the largest graph.
            needed = (graphs.sizes[0], graphs.sizes[-1]) if defer else graphs.sizes
            for size in dict.fromkeys(needed):
                graphs.capture(size)
        self._manifest = Manifest(self.runner)

    def commit(self, plan: LoadPlan, report: OnProgress, *, plain_reads: bool = False) -> None:
        """The first maps what it can. Any later one is an update, and writes in the same places."""
        is_first, self._holds_placeholders = self._holds_placeholders, False
        if not is_first:
            self._layout = self.layout_of_update(plan)
            list(self.mapped.detach())
        reader, self._reader = self._open_readers(plan, plain_reads)
        files = reader.files
        mapped = self.mapped.blocks if is_first and not plan.stream and self._attach(files) else {}
        everything = list(transfers(self._layout))
        self._written = [transfer for transfer in everything if transfer.parameter in mapped]
        work = [transfer for transfer in everything if transfer.parameter not in mapped]

        def copy(transfer: Transfer) -> None:
            target = self.storage.target(transfer)
            self._uploader.upload(lambda host: reader.fill(transfer.piece, host), target)

        done, total = 0, sum(transfer.nbytes for transfer in work)

        def on_wait() -> None:
            report(done, total)

        for transfer in reader.for_each(copy, work, self._config.commit_threads, on_wait):
            self._written.append(transfer)
            done += transfer.nbytes
            report(done, total)
        self._uploader.wait()
        files.check_unchanged()

    def check_storage(self) -> None:
        """Identity and coverage, and any other check that comes before the canary."""
        assert self._manifest is not None
        self._manifest.check(self.runner)
        verify.check_coverage(self.storage, self._written)
        # In the order that the bytes arrive, so that over mapped files it keeps pace with the disk.
        if names := {p.name for p in self._layout if self._needs_scan(p)}:
            self._scan([t for t in self._written if t.parameter in names])

    def check_values(self, after_collectives: Callable[[], None] = lambda: None) -> bool:
        """Canary and content. False if the logits are not finite, though these weights are."""
        finite = True
        for canary in self._canaries:
            finite = finite and canary.run()
            for size in canary.graphs.captured if finite and canary.graphs else ():
                canary.check_graph(size)
        after_collectives()
        self._check_content()
        if not finite:
            self._scan(self._written)
        if self._mapping == "if_leased" and self.mapped.writer_is_waiting():
            list(self.mapped.detach())  # its wait may be nearly over
        self.mapped.check_unchanged()
        if not self.mapped.is_attached:
            self._reader = None
        return finite

    def capture_next(self) -> None:
        """One of the graphs that `capture` left. It passes the checks before it is used."""
        canary = next(each for each in self._canaries if each.graphs and each.graphs.missing)
        assert canary.graphs is not None and self._manifest is not None
        canary.graphs.capture(size := canary.graphs.missing[0])
        self._manifest.check(self.runner)
        canary.check_graph(size)

    def detach(self) -> Iterator[int]:
        """Lets the files go, and yields the bytes of each piece. Steps may run meanwhile."""
        yield from self.mapped.detach()
        self._reader = None

    def layout_of_update(self, plan: LoadPlan) -> list[Parameter]:
        """Refuses a plan that does not fit this storage."""

        def forms(layout: Sequence[Parameter]) -> set[tuple[str, object]]:
            return {(p.name, (p.shape, p.dtype, p.packing)) for p in layout}

        layout = lay_out(plan, self._device)
        if differing := forms(layout) ^ forms(self._layout):
            raise LaunchError(
                f"{min(name for name, _ in differing)} is quantized differently in the new "
                "checkpoint, so it cannot be written in place. Start a new server for it."
            )
        return layout

    def _open_readers(self, plan: LoadPlan, plain_reads: bool) -> tuple[Reader, Reader]:
        """One for commit, and one for the checks."""
        if plan.stream:
            from launcher.worker.weights.arriving import ArrivingReader

            return (arriving := ArrivingReader(plan.files, plan.stream, self._layout)), arriving
        files, seed = OpenFiles(plan.files), self._config.seed or 0
        plain = plain_reads or not (self._config.use_mmap or plan.format == "fastsafetensors")
        checker = open_reader(plan, files, plain=True, seed=seed)
        return open_reader(plan, files, plain=plain, seed=seed), checker

    def _attach(self, files: OpenFiles) -> bool:
        if not self.mapped.blocks:
            return False
        grace = files.take_leases()
        if self._mapping == "if_leased" and self.mapped.nbytes > grace * _SLOWEST_COPY:
            files.end_leases()
            return False
        self.mapped.attach(files)
        return True

    def _check_content(self) -> None:
        if self._reader is not None:
            verify.check_content(self.storage, self._written, self._reader)

    def _needs_scan(self, parameter: Parameter) -> bool:
        """Whether it may hold a fault that the canary would not meet."""
        if parameter.dtype == "int32":  # any 4-bit value is sound, but not any index
            return bool(parameter.pieces[0].bound)
        if parameter.kind == "experts":  # the canary reads few of these
            blocks = self.storage.blocks[parameter.name]
            return parameter.dtype != self._dtype or not all(map(self._kernels.is_finite, blocks))
        if parameter.name.startswith(DRAFT_MODEL):  # a draft's canary stops short of its head
            return parameter.name.removeprefix(DRAFT_MODEL).startswith(("embed.", "head."))
        # It reads one row of an untied embedding.
        return parameter.name == "embed.weight" and not self.runner.model.config.tied_head

    def _scan(self, written: list[Transfer]) -> None:
        if self._reader is not None:
            for transfer in written:
                verify.check_finite(transfer, self.storage.target(transfer), self._reader)
