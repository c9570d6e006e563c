"""The report that `--dry-run` prints."""

from collections import Counter

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.group_indices import assumed_in_order, sample_order
from launcher.checkpoint.plan import LoadPlan
from launcher.checkpoint.planner import make_dummy_plan
from launcher.checkpoint.prefetch import planned_ranges
from launcher.checkpoint.snapshot import Snapshot
from launcher.host import format_bytes
from server.layers.quantization.registry import quant_method
from server.models.spec import MTP


def dry_run_report(snapshot: Snapshot) -> str:
    options, weights, task = snapshot.options, snapshot.weights, snapshot.task
    served, *drafts = weights.checkpoints
    config = served.plan.config if served.plan else snapshot.config
    plan = weights.plan or make_dummy_plan(served.stored, options)
    per_rank = f" on each of {options.tp_size} ranks" if options.tp_size > 1 else ""
    context = options.context_length or config.max_positions
    kv_bytes, state_bytes = plan.kv_bytes_per_token(), plan.spec().state_bytes()
    taken = zip(served.selection.names, served.files, strict=True)
    heads = {"tokens": "tied" if config.tied_head else "separate", "score": "score", "none": "no"}
    form = "as stored" if plan.quantization else f"in {plan.dtype}"
    state = f"{format_bytes(state_bytes)} a request or snapshot{per_rank}"
    experts, quantization = config.experts, plan.quantization or served.stored.quantization
    skipped, tower_files = served.selection.skipped, served.tower.own_files if served.tower else {}
    sections: dict[str, list[str]] = {
        "model": [options.model_path],
        "commit": [snapshot.commit] if snapshot.commit else [],
        "architecture": [
            f"{config.model_type}, {config.num_layers} layers, hidden size {config.hidden_size}, "
            f"{config.num_heads} query and {config.num_kv_heads} KV heads, "
            f"{config.rope.kind} RoPE, {heads[config.head]} head"
        ],
        "task": [f"{task.kind}, {task.pooling} pooling"] if task else [],
        "experts": [f"{experts.top_k} of {experts.count} for each token"] if experts else [],
        "sliding window": [
            f"{size} tokens, in {layers} of the layers"
            for size, layers in Counter(filter(None, config.windows)).items()
        ],
        "tokenizer": [str(snapshot.tokenizer_folder) if snapshot.has_tokenizer else "none"],
        "format": [weights.format],
        "files taken": [f"{name} ({format_bytes(file.size)})" for name, file in taken],
        "files skipped": [
            f"{name}: {why}" for name, why in skipped.items() if name not in tower_files
        ],
        "to download": [format_bytes(weights.missing_bytes)] if weights.missing_bytes else [],
        "tensors": [_describe_tensors(weights.plan)],
        "tensors skipped": [f"{count}: {why}" for why, count in served.skipped_tensors.items()],
        "draft layer": [weight.name for weight in plan.ranks[0] if weight.name.startswith(MTP)],
        "draft model": list(map(_describe_draft, drafts)),
        "dtype": [plan.dtype],
        "quantization": [quant_method(quantization).describe(plan.ranks[0])],
        "group indices": _describe_group_indices(served),
        "weights": [f"{format_bytes(plan.weight_bytes(0))} {form}{per_rank}"],
        "vision tower": _describe_tower(snapshot),
        "KV cache": [
            f"{format_bytes(kv_bytes)} a token{per_rank}; "
            f"{format_bytes(kv_bytes * context)} for a context of {context}"
        ],
        "recurrent state": [state] if state_bytes else [],
    }
    return "\n".join(
        f"{'' if number else title:<17}{line}"
        for title, lines in sections.items()
        for number, line in enumerate(lines)
    )


def _describe_tower(snapshot: Snapshot) -> list[str]:
    if snapshot.tower_error:
        return [f"not served. {snapshot.tower_error}"]
    if (tower := snapshot.tower) is None or tower.plan is None:
        return []
    size = format_bytes(tower.plan.weight_bytes(0))
    return [f"{size} more on each rank, loaded after the model is ready", *tower.own_files]


def _describe_draft(draft: Checkpoint) -> str:
    config, size = draft.stored.model, format_bytes(sum(file.size for file in draft.files))
    return f"{draft.options.model_path}: {config.model_type}, {config.num_layers} layers, {size}"


def _describe_group_indices(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.plan is None or not (total := len(assumed_in_order(checkpoint.plan))):
        return []
    in_order = sum(sample_order(checkpoint.plan, checkpoint.peek))
    rest = "; a load checks the rest" if in_order < total else ""
    return [f"{in_order} of {total} were read and found in order{rest}"]


def _describe_tensors(plan: LoadPlan | None) -> str:
    if plan is None:
        return "not checked: reading a pickle needs torch, so the sizes below come from the config"
    if plan.format == "dummy":
        return "random, from the config alone"
    dtypes = Counter(piece.source.dtype for weight in plan.ranks[0] for piece in weight.pieces)
    counts = ", ".join(f"{count} in {dtype}" for dtype, count in dtypes.items())
    nbytes = sum(stop - start for _, start, stop in planned_ranges(plan))
    return f"{counts}; {format_bytes(nbytes)} to read"
