"""Makes the load plan: which block of which stored tensor fills each parameter of each rank."""

from collections.abc import Iterator, Sequence
from typing import cast, get_args

from msgspec.structs import replace

from launcher.checkpoint.configs.config import StoredConfig
from launcher.checkpoint.inventory import Inventory
from launcher.checkpoint.options import CheckpointOptions
from launcher.checkpoint.plan import Draft, Format, LoadPlan, WeightFile
from server.core.buffer import row_major
from server.core.config import DType, ModelConfig
from server.errors import LaunchError
from server.layers.parameters import Parameter, ParameterSpec, Piece, Source
from server.layers.quantization.registry import quant_method
from server.models.family import find_family
from server.models.spec import EMBEDDING, HEAD, MTP, ModelSpec, mtp_config


def make_plan(
    options: CheckpointOptions, format: Format, files: Sequence[WeightFile], inventory: Inventory
) -> LoadPlan:
    stored = inventory.stored
    config, embedding = _resolve_tied_head(inventory)
    dtype = _choose_dtype(options, stored, inventory.take(embedding).dtype)
    method, draft = quant_method(stored.quantization), _mtp_draft(config, dtype, stored, options)
    if draft and not any(name.startswith(f"{MTP}layers.") for name in inventory.tensors):
        raise LaunchError(
            f"The weights in {stored.path.parent} have no multi-token-prediction layer "
            f"{options.draft_model_idx}. Check --draft-model-idx. transformers drops the layer "
            "when it saves a model, and --speculative-algorithm NGRAM needs none."
        )
    ranks = tuple(
        tuple(part for spec in specs for part in method.plan(spec, inventory, spec.dtype or dtype))
        for specs in specs_by_rank(config, draft, options.tp_size, embedding)
    )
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
    """Plan from the config alone, for dummy weights or to size a pickle before it is described."""
    config, dtype = stored.model, _choose_dtype(options, stored)
    draft = _mtp_draft(config, dtype, stored, options)
    ranks = tuple(
        tuple(dummy_parameter(spec, dtype) for spec in specs)
        for specs in specs_by_rank(config, draft, options.tp_size, EMBEDDING)
    )
    return LoadPlan(config=config, dtype=dtype, format="dummy", ranks=ranks, draft=draft)


def specs_by_rank(
    config: ModelConfig, draft: Draft | None, tp_size: int, embedding: str
) -> Iterator[list[ParameterSpec]]:
    for rank in range(tp_size):
        mtp = ModelSpec(draft.config, rank, tp_size).mtp_parameters() if draft else ()
        yield [*ModelSpec(config, rank, tp_size).parameters(embedding), *mtp]


def dummy_parameter(spec: ParameterSpec, dtype: DType) -> Parameter:
    pieces = tuple(
        Piece(Source(part.name, -1, dtype, part.shape, 0, row_major(part.shape)), part.spans)
        for part in spec.parts
    )
    return Parameter(spec.name, spec.kind, spec.dtype or dtype, pieces)


def _choose_dtype(options: CheckpointOptions, stored: StoredConfig, embedding: str = "") -> DType:
    """Use --dtype, or else the config's dtype, or else the stored embedding's."""
    flag = "float16" if options.dtype == "half" else options.dtype
    choices = flag, (stored.dtype or "").removeprefix("torch."), embedding, "bfloat16"
    return cast(DType, next(dtype for dtype in choices if dtype in get_args(DType)))


def _resolve_tied_head(inventory: Inventory) -> tuple[ModelConfig, str]:
    """Return the config with its final `tied_head`, and the name of the stored embedding."""
    config, path = inventory.stored.model, inventory.stored.path
    embed, head = inventory.tensors.get(EMBEDDING), inventory.tensors.get(HEAD)
    if config.head != "tokens":
        if not embed:
            return config, HEAD if head else EMBEDDING
        inventory.skip("lm_head.", "the head for tokens, which this model does not use")
        return config, EMBEDDING
    if embed and head:
        # A pickle stores tied tensors once, under both names.
        if is_tied := replace(head, name=embed.name) == embed:
            inventory.take(HEAD)
        return replace(config, tied_head=is_tied), EMBEDDING
    if embed and not config.tied_head:
        raise LaunchError(
            f"The weights in {path.parent} have no head ({HEAD}), and {path.name} "
            "does not tie it to the embedding. Save the model with its head, or set "
            "tie_word_embeddings if it was trained so. An embedding model needs --is-embedding."
        )
    return config, HEAD if head and config.tied_head else EMBEDDING


def _mtp_draft(
    config: ModelConfig, dtype: DType, stored: StoredConfig, options: CheckpointOptions
) -> Draft | None:
    if options.draft_model_idx is None:
        return None
    family = find_family(config.model_type)
    if family and family.has_mtp and config.head == "tokens":
        return Draft(mtp_config(config), dtype, None, is_mtp=True)
    raise LaunchError(
        "NEXTN serves the MTP layer of a Qwen3.5 or Qwen3-Next model that generates text, and "
        f"{stored.path} describes another model. Use --speculative-algorithm NGRAM or STANDALONE."
    )
