"""A separate draft model: its options, its fit with the served model, and their joint plan."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.plan import DRAFT_MODEL, Draft, LoadPlan
from server.errors import LaunchError
from server.files import read_bytes, vocabulary_file
from server.layers.parameters import Parameter, Source

if TYPE_CHECKING:
    from launcher.checkpoint.snapshot import Snapshot

T = TypeVar("T")

# The sizes of one family pad their embeddings differently, and add a few special tokens.
_MAX_EXTRA_TOKENS = 128
# These values of --load-format apply to the draft too. The others describe only the served model.
_SHARED_FORMATS = ("dummy", "fastsafetensors", "npcache")


def draft_options(served: CheckpointOptions) -> CheckpointOptions:
    """Drop the flags that describe the served model's files. --dtype applies to both models."""
    return replace(
        served,
        model_path=served.draft_model_path,
        revision=None,
        tokenizer_path=None,
        chat_template=None,
        load_format=served.load_format if served.load_format in _SHARED_FORMATS else "auto",
        quantization=None,
        context_length=None,
        config_overrides={},
        draft_model_path=None,
        lora=None,
        language_model_only=True,
        is_draft=True,
    )


def check_can_draft(served: "Snapshot", draft: "Snapshot") -> None:
    if draft.config.head != "tokens":
        raise LaunchError(f"{draft.options.model_path} makes no text, so it cannot draft any.")
    if difference := _vocabulary_difference(served, draft):
        raise LaunchError(
            f"{draft.options.model_path} has another vocabulary than {served.options.model_path}: "
            f"{difference}. Use a smaller model of the same family."
        )


def _vocabulary_difference(served: "Snapshot", draft: "Snapshot") -> str | None:
    served_file, draft_file = map(_vocabulary_path, (served, draft))
    served_size, draft_size = served.config.vocab_size, draft.config.vocab_size
    if abs(served_size - draft_size) > (_MAX_EXTRA_TOKENS if served_file and draft_file else 0):
        return f"it has {draft_size} tokens, not {served_size}"
    if not (served_file and draft_file) or read_bytes(served_file) == read_bytes(draft_file):
        return None
    expected, found = (
        {id: token for token, id in snapshot.load_tokenizer().backend.get_vocab().items()}
        for snapshot in (served, draft)
    )
    if differing := [id for id in expected.keys() & found.keys() if expected[id] != found[id]]:
        first = min(differing)
        return f"its token {first} is {found[first]!r}, not {expected[first]!r}"
    if len(expected.keys() ^ found.keys()) > _MAX_EXTRA_TOKENS:
        return f"its tokenizer has {len(found)} tokens, not {len(expected)}"
    return None


def _vocabulary_path(snapshot: "Snapshot") -> Path | None:
    folder = snapshot.tokenizer_folder
    name = vocabulary_file(lambda name: (folder / name).exists())
    return folder / name if name else None


def join_plans(served: LoadPlan, draft: LoadPlan) -> LoadPlan:
    """Append the draft's files and parameters to a plan, so that both load as one model."""
    offset = len(served.files)
    return replace(
        served,
        files=served.files + draft.files,
        ranks=tuple(
            (*parameters, *(_as_draft(parameter, offset) for parameter in draft_parameters))
            for parameters, draft_parameters in zip(served.ranks, draft.ranks, strict=True)
        ),
        draft=Draft(draft.config, draft.dtype, draft.quantization),
    )


def _as_draft(parameter: Parameter, offset: int) -> Parameter:
    pieces = tuple(_shift_files(piece, offset) for piece in parameter.pieces)
    return replace(parameter, name=DRAFT_MODEL + parameter.name, pieces=pieces)


def _shift_files(value: T, offset: int) -> T:
    """Add `offset` to the file index of every `Source` in a piece, including its scales."""
    if isinstance(value, Source):
        return replace(value, file=value.file + offset) if value.file >= 0 else value
    if isinstance(value, Struct):
        return type(value)(*(_shift_files(field, offset) for field in astuple(value)))
    return value
