"""The base class, field types and sampling keys that the protocols' request bodies share."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.grammar.constraint import Constraint, json_schema
from server.frontend.request import GenerationRequest, SamplingParams
from server.http.bodies.validation import parse_body

_Item = TypeVar("_Item")

# Without fail_fast, a million wrong items would make a million errors.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Batch = Annotated[list[_Item], Field(fail_fast=True, min_length=1, max_length=limits.BATCH_SIZE)]
TokenIds = Items[int]
Count = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Rid = Annotated[str, Field(min_length=1, max_length=limits.RID_CHARS)]
CacheSalt = Annotated[str, Field(max_length=limits.RID_CHARS)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63, description="The highest is served first.")]
ModelName = Annotated[
    str | None,
    Field(description="The model or adapter to use. By default, the first model."),
]
KeepLastTokens = Annotated[
    Annotated[int, Field(ge=1)] | Literal[-1] | None,
    Field(description="Keep only this many tokens, from the prompt's end; -1 keeps all that fit."),
]
# Maps the key of each feature that this server lacks to the values that leave the feature off.
Unsupported = Mapping[str, tuple[object, ...]]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_STRING_CHARS)]
StopStrings = Annotated[Items[_Stop], Field(max_length=limits.STOP_STRINGS)]
_BiasedId = Annotated[str, Field(pattern="^[0-9]{1,10}$")]
_MODEL_DEFAULTS = frozenset(
    {"temperature", "top_p", "top_k", "min_p"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty"}
)
# SGLang's names for the sampling keys that OpenAI's routes spell differently.
OPENAI_SPELLINGS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
}
_INLINE_BYTES = 2**15  # A body of this size takes at most a few milliseconds to validate.
_PIECE_IDS = 1024


def _validate_in_pieces(ids: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Check a long list of ids in short calls, since pydantic would hold the GIL throughout."""
    if type(ids) is not list or len(ids) <= _PIECE_IDS:
        return validate(ids)
    for start in range(0, len(ids), _PIECE_IDS):
        if set(map(type, ids[start : start + _PIECE_IDS])) != {int}:
            return validate(ids)  # This names the wrong item.
    return ids


PromptIds = Annotated[TokenIds, WrapValidator(_validate_in_pieces)]


def field_error(key: str | None, reason: str) -> PydanticCustomError:
    """Make a validation error about one key of an object, or about the whole object."""
    return PydanticCustomError("refused", "{reason}", {"key": key, "reason": reason})


def example(**body: JsonValue) -> ConfigDict:
    """Configure a route's body, with the example that the OpenAPI page offers and a test sends.

    Its validator is built when its module is imported, which happens off the event loop.
    """
    return ConfigDict(json_schema_extra={"examples": [body]}, defer_build=False)


def cache_namespace(cache_salt: str, extra_key: str) -> str:
    """Combine the two keys. The length prefix keeps different pairs from colliding."""
    return f"{len(cache_salt)}:{cache_salt}{extra_key}" if cache_salt or extra_key else ""


def _only_constraint(*candidates: Constraint | None) -> Constraint | None:
    constraints = [constraint for constraint in candidates if constraint is not None]
    if len(constraints) > 1:
        first, second = constraints[0].param, constraints[1].param
        raise InvalidRequestError(second, f"Give only one of {first} and {second}.")
    return constraints[0] if constraints else None


def split_prompts(
    value: str | list[str] | list[int] | list[list[int]],
) -> tuple[list[str | list[int]], bool]:
    """Return the prompts as a list, and whether the client sent them as a batch."""
    if isinstance(value, str) or not value or isinstance(value[0], int):
        return [cast("str | list[int]", value)], False
    return cast("list[str | list[int]]", value), True


def text_or_input_ids(
    text: str | list[str] | None, input_ids: list[int] | list[list[int]] | None
) -> tuple[str, list[str | list[int]], bool]:
    """Return the key that holds the prompts, the prompts, and whether they are a batch."""
    if text is not None and input_ids is None:
        return "text", *split_prompts(text)
    if input_ids is not None and text is None:
        return "input_ids", *split_prompts(input_ids)
    raise InvalidRequestError("text", "Give either text or input_ids.")


class Body(BaseModel):
    """Types are exact, null means the default, and an unknown key is refused by name."""

    # With `defer_build`, pydantic builds no validator for a base class or a part of a body.
    model_config = ConfigDict(strict=True, protected_namespaces=(), defer_build=True)

    unsupported: ClassVar[Unsupported] = {}
    # Maps each key that belongs elsewhere in the body, or on another route, to what to do instead.
    misplaced: ClassVar[Mapping[str, str]] = {}
    ignores_unknown_keys: ClassVar[bool] = False
    meaningful_nulls: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    async def from_json(cls, body: bytes) -> Self:
        """Parse and validate a body. Use a thread for a large one, to keep the event loop free."""
        if len(body) <= _INLINE_BYTES:
            return parse_body(body, cls)
        return await asyncio.to_thread(parse_body, body, cls)

    @model_validator(mode="before")
    @classmethod
    def _filter_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields, accepted = cls.model_fields, {}
        for key, value in data.items():
            if value is None and key not in cls.meaningful_nulls:
                continue
            if key in fields:
                accepted[key] = value
            elif key in cls.unsupported:
                if value not in cls.unsupported[key]:
                    raise field_error(key, "This server does not support it")
            elif key in cls.misplaced and value != {}:
                raise field_error(key, cls.misplaced[key])
            elif not cls.ignores_unknown_keys:
                raise field_error(key[:100], "This server has no such parameter")
        return accepted


class LenientBody(Body):
    """Ignores unknown keys, since clients add keys of their own."""

    ignores_unknown_keys = True


class SchedulingFields(LenientBody):
    """The keys that choose a request's model, adapter, prefix cache and place in the queue."""

    model: ModelName = None
    lora_path: str = Field(default="", description="The name of a loaded LoRA adapter.")
    cache_salt: CacheSalt = Field(default="", description="Isolates the prefix cache.")
    extra_key: CacheSalt = Field(default="", description="Acts as a second cache_salt.")
    priority: Priority = 0

    def generation_request(self, **fields: Any) -> GenerationRequest:
        salt = cache_namespace(self.cache_salt, self.extra_key)
        return GenerationRequest(
            cache_salt=salt, priority=self.priority, adapter=self.lora_path, **fields
        )


class SamplingFields(Body):
    """The sampling keys that have the same name in SGLang's API and OpenAI's."""

    temperature: float = Field(default=1.0, ge=0, description="Near zero is greedy.")
    top_p: float = Field(default=1.0, ge=0, le=1, description="0 is greedy.")
    top_k: int = Field(default=-1, ge=-1, description="-1 or 0 is no limit.")
    min_p: float = Field(default=0.0, ge=0, le=1)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0, le=2)
    stop: _Stop | StopStrings = []
    stop_token_ids: TokenIds = Field(default=[], max_length=limits.STOP_TOKEN_IDS)
    no_stop_trim: bool = Field(
        default=False, description="Keep the stop string or token in the text."
    )
    ignore_eos: bool = False
    n: int = Field(default=1, ge=1, le=limits.SAMPLES, description="Samples for each prompt.")
    logit_bias: dict[_BiasedId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, description="Added to the logit of each token id."
    )
    skip_special_tokens: bool = True
    json_schema: str | dict[str, Any] | None = Field(
        default=None, description="The reply is JSON that fits this schema."
    )
    regex: str | None = Field(default=None, description="The whole reply matches this.")
    ebnf: str | None = Field(default=None, description="The reply follows this GBNF grammar.")

    def to_params(
        self, *constraints: Constraint | None, model_defaults: bool, **fields: Any
    ) -> SamplingParams:
        """Convert these keys. `constraints` and `fields` come from a subclass's own keys.

        With `model_defaults`, an omitted key takes the checkpoint's value.
        """
        schema = self.json_schema
        constraint = _only_constraint(  # As in SGLang, an empty string means no grammar.
            *constraints,
            None if schema is None or schema == "" else json_schema(schema, "json_schema"),
            Constraint("regex", self.regex, "regex") if self.regex else None,
            Constraint("ebnf", self.ebnf, "ebnf") if self.ebnf else None,
        )
        left_out = _MODEL_DEFAULTS - self.model_fields_set if model_defaults else ()
        return SamplingParams(
            n=self.n,
            logit_bias={int(token_id): bias for token_id, bias in self.logit_bias.items()},
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            no_stop_trim=self.no_stop_trim,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            constraint=constraint,
            **{key: getattr(self, key) for key in _MODEL_DEFAULTS if key not in left_out},
            **fields,
        )

    @field_validator("top_k")
    @classmethod
    def _zero_is_no_limit(cls, top_k: int) -> int:
        return top_k or -1

    @field_validator("stop", "stop_sequences", mode="before", check_fields=False)
    @classmethod
    def _without_empty_strings(cls, stop: Any) -> Any:
        if isinstance(stop, list):
            return [text for text in stop if text != ""]
        return [] if stop == "" else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _not_too_many(cls, biases: Any) -> Any:
        # pydantic's max_length would validate every entry before it counted them.
        if isinstance(biases, dict) and len(biases) > limits.LOGIT_BIASES:
            raise field_error(None, f"Input should have at most {limits.LOGIT_BIASES} entries")
        return biases
