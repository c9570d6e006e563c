"""A draft model's own checkpoint: found beside the served one's, and joined to its plan."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.plan import DRAFT_MODEL, Draft, LoadPlan
from server.errors import LaunchError
from server.files import read_bytes, vocabulary_file
from server.layers.parameters import Parameter, Piece, Source

# Sizes of one family pad their tables differently, and add a few special tokens.
_MOST_EXTRA_TOKENS = 128
_SHARED_FORMATS = ("dummy", "fastsafetensors", "npcache")  # the others only pick files


def resolve_draft(
    served: Checkpoint, resolve: Callable[[CheckpointOptions], Checkpoint]
) -> Checkpoint:
    """No flag about the served model's files applies to it, but --dtype does."""
    options, path = served.options, served.options.draft_model_path
    assert path is not None
    own = replace(
        options,
        model_path=path,
        revision=None,
        tokenizer_path=None,
        chat_template=None,
        load_format=options.load_format if options.load_format in _SHARED_FORMATS else "auto",
        quantization=None,
        context_length=None,
        config_overrides={},
        draft_model_path=None,
        lora=None,
    )
    try:
        draft = resolve(own)
        if draft.config.head != "tokens":
            raise LaunchError(f"{path} makes no text, so it cannot draft any.")
        _check_vocabulary(served, draft)
    except LaunchError as error:
        raise LaunchError(f"--speculative-draft-model-path: {error}") from error
    return draft


def _check_vocabulary(served: Checkpoint, draft: Checkpoint) -> None:
    ours, theirs = served.config.vocab_size, draft.config.vocab_size
    files = [_vocabulary_path(each.tokenizer_folder) for each in (served, draft)]
    difference = None
    if abs(ours - theirs) > (_MOST_EXTRA_TOKENS if all(files) else 0):
        difference = f"it has {theirs} tokens, not {ours}"
    elif files[0] and files[1] and read_bytes(files[0]) != read_bytes(files[1]):
        difference = _token_difference(served, draft)
    if difference:
        raise LaunchError(
            f"{draft.options.model_path} has another vocabulary than {served.options.model_path}: "
            f"{difference}. Use a smaller model of the same family."
        )


def _vocabulary_path(folder: Path) -> Path | None:
    name = vocabulary_file(lambda name: (folder / name).exists())
    return folder / name if name else None


def _token_difference(served: Checkpoint, draft: Checkpoint) -> str | None:
    ours, theirs = (
        {id: token for token, id in each.load_tokenizer().backend.get_vocab().items()}
        for each in (served, draft)
    )
    if differing := [id for id in ours.keys() & theirs.keys() if ours[id] != theirs[id]]:
        first = min(differing)
        return f"its token {first} is {theirs[first]!r}, not {ours[first]!r}"
    if len(ours.keys() ^ theirs.keys()) > _MOST_EXTRA_TOKENS:
        return f"its tokenizer has {len(theirs)} tokens, not {len(ours)}"
    return None


def joined(served: LoadPlan, draft: LoadPlan) -> LoadPlan:
    """One plan, so that no phase has to know of the draft. Its files and parameters come last."""

    def source(old: Source) -> Source:
        return replace(old, file=old.file + len(served.files)) if old.file >= 0 else old

    def piece(old: Piece) -> Piece:
        scale, int4 = old.scale, old.int4
        if int4:
            zeros, indices = (each and source(each) for each in (int4.zeros, int4.indices))
            int4 = replace(int4, zeros=zeros, indices=indices)
        scale = scale and replace(scale, source=source(scale.source))
        return replace(old, source=source(old.source), scale=scale, int4=int4)

    def parameter(old: Parameter) -> Parameter:
        return replace(old, name=DRAFT_MODEL + old.name, pieces=tuple(map(piece, old.pieces)))

    ranks = zip(served.ranks, draft.ranks, strict=True)
    return replace(
        served,
        files=served.files + draft.files,
        ranks=tuple((*ours, *map(parameter, theirs)) for ours, theirs in ranks),
        draft=Draft(draft.config, draft.dtype, draft.quantization),
    )
