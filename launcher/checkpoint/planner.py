"""Makes the load plan: which block of which stored tensor fills each parameter of each rank."""

from collections.abc import Iterator, Sequence
from typing import cast, get_args

from msgspec.structs import replace

from launcher.checkpoint.configs.config import StoredConfig
from launcher.checkpoint.inventory import Inventory
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.plan import Draft, Format, LoadPlan, WeightFile
from server.core.config import DType, ModelConfig
from server.errors import LaunchError
from server.layers.parameters import Parameter, ParameterSpec, Piece, Source, row_major
from server.layers.quantization import quant_method
from server.models.family import find_family
from server.models.spec import EMBEDDING, HEAD, MTP, ModelSpec, mtp_config


def make_plan(
    stored: StoredConfig,
    options: CheckpointOptions,
    format: Format,
    files: Sequence[WeightFile],
    inventory: Inventory,
) -> LoadPlan:
    config, embedding = _resolve_tied_head(stored, inventory)
    dtype = choose_dtype(options, stored, inventory.take(embedding).dtype)
    method, draft = quant_method(stored.quantization), _mtp_layer(config, dtype, stored, options)

    def parameters(rank: int) -> Iterator[Parameter]:
        for spec in ModelSpec(config, rank, options.tp_size).parameters(embedding):
            yield from method.plan(spec, inventory, spec.dtype or dtype)
        if draft:
            _check_has_mtp(stored, inventory, options.draft_model_idx)
            for spec in ModelSpec(draft.config, rank, options.tp_size).mtp_parameters():
                yield from method.plan(spec, inventory, spec.dtype or dtype)

    ranks = tuple(tuple(parameters(rank)) for rank in range(options.tp_size))
    inventory.check_all_taken()
    return LoadPlan(
        config=config,
        dtype=dtype,
        format=format,
        quantization=stored.quantization,
        files=tuple(files),
        ranks=ranks,
        draft=draft,
    )


def make_dummy_plan(stored: StoredConfig, options: CheckpointOptions) -> LoadPlan:
    """A plan from the config alone. It also sizes a checkpoint whose tensors are not known yet."""
    dtype = choose_dtype(options, stored)
    draft = _mtp_layer(stored.model, dtype, stored, options)

    def parameter(spec: ParameterSpec) -> Parameter:
        pieces = tuple(
            Piece(Source(part.name, -1, dtype, part.shape, 0, row_major(part.shape)), part.spans)
            for part in spec.parts
        )
        return Parameter(spec.name, spec.kind, spec.dtype or dtype, pieces)

    def specs(rank: int) -> Iterator[ParameterSpec]:
        yield from ModelSpec(stored.model, rank, options.tp_size).parameters()
        if draft:
            yield from ModelSpec(draft.config, rank, options.tp_size).mtp_parameters()

    return LoadPlan(
        config=stored.model,
        dtype=dtype,
        format="dummy",
        quantization=None,
        files=(),
        ranks=tuple(tuple(map(parameter, specs(rank))) for rank in range(options.tp_size)),
        draft=draft,
    )


def choose_dtype(
    options: CheckpointOptions, stored: StoredConfig, found: str | None = None
) -> DType:
    """The flag, else the config, else the type of the stored embedding."""
    asked = "float16" if options.dtype == "half" else options.dtype
    named = (stored.dtype or "").removeprefix("torch.")
    return cast(DType, next(d for d in (asked, named, found, "bfloat16") if d in get_args(DType)))


def _resolve_tied_head(stored: StoredConfig, inventory: Inventory) -> tuple[ModelConfig, str]:
    """Whether the head shares the embedding's storage, and the name that this is stored under."""
    config = stored.model
    embed, head = inventory.entries.get(EMBEDDING), inventory.entries.get(HEAD)
    if config.head != "tokens":
        if not embed:
            return config, HEAD if head else EMBEDDING
        inventory.skip("lm_head.", "the head for tokens, which this model does not use")
        return config, EMBEDDING
    if embed and head:
        # A pickle holds tied tensors once, under both names.
        same = (
            embed.file == head.file and replace(head.tensor, name=embed.tensor.name) == embed.tensor
        )
        if same:
            inventory.take(HEAD)
        return replace(config, tied_head=same), EMBEDDING
    if embed and not config.tied_head:
        raise LaunchError(
            f"The weights in {stored.path.parent} have no head ({HEAD}), and {stored.path.name} "
            "does not tie it to the embedding. Save the model with its head, or set "
            "tie_word_embeddings if it was trained so. An embedding model needs --is-embedding."
        )
    return config, HEAD if head and config.tied_head else EMBEDDING


def _mtp_layer(
    config: ModelConfig, dtype: DType, stored: StoredConfig, options: CheckpointOptions
) -> Draft | None:
    if options.draft_model_idx is None:
        return None
    family = find_family(config.model_type)
    if family and family.has_mtp and config.head == "tokens":
        return Draft(mtp_config(config), dtype, None, is_mtp=True)
    raise LaunchError(
        "NEXTN serves the MTP layer of a Qwen3.5 or Qwen3-Next model that makes text, and "
        f"{stored.path} is not of one. Use --speculative-algorithm NGRAM or STANDALONE."
    )


def _check_has_mtp(stored: StoredConfig, inventory: Inventory, index: int | None) -> None:
    if not any(name.startswith(f"{MTP}layers.") for name in inventory.entries):
        raise LaunchError(
            f"The weights in {stored.path.parent} have no multi-token-prediction layer {index}. "
            "Check --draft-model-idx. transformers drops the layer when it saves a model, and "
            "--speculative-algorithm NGRAM needs none."
        )
