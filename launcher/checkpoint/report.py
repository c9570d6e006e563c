"""What `--dry-run` prints."""

from collections import Counter

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.plan import LoadPlan
from launcher.checkpoint.planner import make_dummy_plan
from launcher.checkpoint.prefetch import planned_ranges
from launcher.host import format_bytes
from server.files import vocabulary_file
from server.layers.quantization import quant_method
from server.models.spec import MTP


def dry_run_report(checkpoint: Checkpoint) -> str:
    config, selection, options = checkpoint.config, checkpoint.selection, checkpoint.options
    sized = checkpoint.plan or make_dummy_plan(checkpoint.stored, options)
    each = f" on each of {options.tp_size} ranks" if options.tp_size > 1 else ""
    context = options.context_length or config.max_positions
    per_token = sized.kv_bytes_per_token()
    state = sized.spec().state_bytes()
    taken = zip(selection.names, checkpoint.files, strict=False)  # a draft's come last
    has_tokenizer = vocabulary_file(lambda name: (checkpoint.tokenizer_folder / name).exists())
    heads = {"tokens": "tied" if config.tied_head else "separate", "score": "score", "none": "no"}
    form = "as stored" if sized.quantization else f"in {sized.dtype}"
    task = checkpoint.stored.task
    sections: dict[str, list[str]] = {
        "model": [options.model_path],
        "commit": [checkpoint.commit] if checkpoint.commit else [],
        "architecture": [
            f"{config.model_type}, {config.num_layers} layers, hidden size {config.hidden_size}, "
            f"{config.num_heads} query and {config.num_kv_heads} KV heads, "
            f"{config.rope.kind} RoPE, {heads[config.head]} head"
        ],
        "task": [f"{task.kind}, {task.pooling} pooling"] if task else [],
        "experts": [f"{e.top_k} of {e.count} for each token"] if (e := config.experts) else [],
        "sliding window": [
            f"{size} tokens, in {layers} of the layers"
            for size, layers in Counter(filter(None, config.windows)).items()
        ],
        "tokenizer": [str(checkpoint.tokenizer_folder) if has_tokenizer else "none"],
        "format": [checkpoint.format],
        "files taken": [f"{name} ({format_bytes(file.size)})" for name, file in taken],
        "files skipped": [f"{name}: {why}" for name, why in selection.skipped.items()],
        "to download": [format_bytes(checkpoint.missing_bytes)] if checkpoint.missing_bytes else [],
        "tensors": [_tensors(checkpoint.plan)],
        "tensors skipped": [f"{n}: {why}" for why, n in checkpoint.skipped_tensors.items()],
        "draft layer": [p.name for p in sized.ranks[0] if p.name.startswith(MTP)],
        "draft model": [_draft(checkpoint.draft)] if checkpoint.draft else [],
        "dtype": [sized.dtype],
        "quantization": [quant_method(checkpoint.stored.quantization).describe(sized.ranks[0])],
        "weights": [f"{format_bytes(sized.weight_bytes(0))} {form}{each}"],
        "KV cache": [
            f"{format_bytes(per_token)} a token{each}; "
            f"{format_bytes(per_token * context)} for a context of {context}"
        ],
        "recurrent state": [f"{format_bytes(state)} a request or snapshot{each}"] if state else [],
    }
    return "\n".join(
        f"{'' if number else title:<17}{line}"
        for title, lines in sections.items()
        for number, line in enumerate(lines)
    )


def _draft(draft: Checkpoint) -> str:
    config, size = draft.config, format_bytes(sum(file.size for file in draft.files))
    return f"{draft.options.model_path}: {config.model_type}, {config.num_layers} layers, {size}"


def _tensors(plan: LoadPlan | None) -> str:
    if plan is None:
        return "not checked: describing a pickle takes torch, so the sizes below are the config's"
    if plan.format == "dummy":
        return "random, from the config alone"
    dtypes = Counter(piece.source.dtype for p in plan.ranks[0] for piece in p.pieces)
    nbytes = sum(stop - start for _, start, stop in planned_ranges(plan))
    return (
        ", ".join(f"{n} in {dtype}" for dtype, n in dtypes.items())
        + f"; {format_bytes(nbytes)} to read"
    )
