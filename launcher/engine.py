"""`Engine`, the public Python API that generates without a port or the caller's event loop."""

import binascii
import io
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Self

from launcher.api import refuse_jobs
from launcher.boot import open_service
from launcher.lifecycle.service_thread import ServiceThread
from launcher.progress_bar import open_progress_bar
from launcher.settings.fields import Settings
from server.errors import RequestError, UsageError
from server.frontend import limits

Params = Mapping[str, Any]

_GENERATE, _CHAT, _ENCODE = "/generate", "/v1/chat/completions", "/encode"
_SERVER_SETTINGS = frozenset(
    {"host", "port", "api_key", "admin_api_key", "allowed_origins", "incremental_streaming_output"}
    | {"disable_access_log", "enable_admin_routes"}
)
_CHAT_SPELLINGS = {
    "max_new_tokens": "max_completion_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
}


class Engine:
    """A verified model, ready when the constructor returns. Calls from any thread share batches.

    Each method calls the handler of an HTTP route, in this process. A request that the route would
    refuse raises `RequestError`, and any other failure raises `LaunchError`. Ctrl-C aborts the
    call's requests and leaves the engine usable.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        """Start the model. The keywords are those of `Settings`, except the HTTP server's."""
        if names := sorted(_SERVER_SETTINGS & settings.keys()):
            raise UsageError(
                f"An Engine has no HTTP server, so it takes no {names[0]}. Use launch()."
            )
        if model_path is not None:
            settings["model_path"] = model_path
        checked = Settings(**settings)
        refuse_jobs(checked)
        if checked.node_rank:
            raise UsageError("Only node 0 takes requests. Run the other nodes with serve().")
        self._thread = thread = ServiceThread(partial(open_service, checked, listen=False))
        try:
            thread.start()
            thread.ready.result()
        except BaseException:
            thread.close()
            raise
        self._client = thread.service.client
        weakref.finalize(self, thread.stop, drain=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Stop the ranks, and fail the calls of other threads. A second call does nothing."""
        self._thread.close()

    def generate(
        self,
        prompts: str | Iterable[Any] | None = None,
        sampling_params: Params | Sequence[Params] | None = None,
        *,
        progress_bar: bool = True,
        return_errors: bool = False,
        **parameters: Any,
    ) -> Any:
        """Continue a text or a list of token ids, or any number of them. Replies are in order.

        The keywords and the replies are those of `/generate`. A keyword's value may be a list
        with one entry for each prompt. With `return_errors`, a refused prompt's `RequestError`
        takes the place of its reply.
        """
        items, is_single = _take_prompts(prompts, parameters)
        self._check_keywords(_GENERATE, parameters)
        images = _encode_images(parameters.pop("image_data", None))
        if isinstance(images, list) and (is_single or not images):  # not one entry for each prompt
            images = [images] * len(items)
        if images is not None:
            parameters["image_data"] = images
        bodies = _prompt_bodies(items, parameters | {"sampling_params": sampling_params}, is_single)
        replies = self._call_each(_GENERATE, bodies, is_single, progress_bar, return_errors)
        if is_single:
            return replies[0]
        samples = []
        for body, reply in zip(bodies, replies, strict=True):
            if isinstance(reply, RequestError):
                samples += [reply] * _sample_count(body)  # Later replies keep their positions.
            else:  # With n > 1, a prompt's reply is a list of samples.
                samples += reply if isinstance(reply, list) else [reply]
        return samples

    def chat(
        self,
        messages: Iterable[Any],
        sampling_params: Params | Sequence[Params] | None = None,
        *,
        progress_bar: bool = True,
        return_errors: bool = False,
        **parameters: Any,
    ) -> Any:
        """Answer a conversation, or any number of them. Replies are in order.

        The keywords and the replies are those of `/v1/chat/completions`. `sampling_params` has the
        same keys as in `generate`, and `return_errors` has the same effect.
        """
        items = _as_list(messages)
        is_single = bool(items) and isinstance(items[0], Mapping | str)
        batch = [items] if is_single else items
        varying = {"sampling_params": sampling_params, "rid": parameters.pop("rid", None)}
        bodies = _per_prompt(varying, len(batch), is_single)
        for conversation, body in zip(batch, bodies, strict=True):
            sampling = body.pop("sampling_params") or {}
            body.update({_CHAT_SPELLINGS.get(key, key): value for key, value in sampling.items()})
            body.update(parameters, messages=conversation)
            self._check_keywords(_CHAT, body)
        replies = self._call_each(_CHAT, bodies, is_single, progress_bar, return_errors)
        return replies[0] if is_single else replies

    def encode(
        self,
        prompts: str | Iterable[Any] | None = None,
        *,
        progress_bar: bool = True,
        return_errors: bool = False,
        **parameters: Any,
    ) -> Any:
        """Embed a text or a list of token ids, or any number of them. Replies are in order.

        The keywords and the replies are those of `/encode`. `return_errors` is as in `generate`.
        """
        items, is_single = _take_prompts(prompts, parameters)
        self._check_keywords(_ENCODE, parameters)
        bodies = _prompt_bodies(items, parameters, is_single)
        replies = self._call_each(_ENCODE, bodies, is_single, progress_bar, return_errors)
        return replies[0] if is_single else replies

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | int | None = None,
        abort_all_requests: bool = False,
        model: str | None = None,
    ) -> Any:
        """Load another checkpoint of the same config. If it is refused, the old weights stay.

        The reply has the `weight_version`, `commit` and `fingerprint` of what was loaded.
        """
        body = {"weight_version": weight_version, "abort_all_requests": abort_all_requests}
        return self._call(
            "/update_weights_from_disk", body | {"model_path": model_path, "model": model}
        )

    def update_weights_from_tensor(
        self,
        named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
        *,
        weight_version: str | int | None = None,
        abort_all_requests: bool = False,
        model: str | None = None,
    ) -> Any:
        """Write any of the model's tensors, by their names in the checkpoint, from torch or NumPy.

        If one is refused, none is written. To send a version in several calls, pause first.
        """
        from launcher.engine_weights import update_weights

        body = {"weight_version": weight_version, "abort_all_requests": abort_all_requests}
        return update_weights(self._thread, named_tensors, body | {"model": model})

    def pause_generation(self, *, mode: str = "abort", model: str | None = None) -> Any:
        """Hold new calls, and abort the running ones or, with "wait", wait for them."""
        return self._call("/pause_generation", {"mode": mode, "model": model})

    def continue_generation(self, *, model: str | None = None) -> Any:
        """Verify the weights that were sent during the pause, and run the held calls."""
        return self._call("/continue_generation", {"model": model})

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | os.PathLike[str],
        *,
        load_inplace: bool = False,
        model: str | None = None,
    ) -> Any:
        """Read and verify an adapter. A call then selects it with `lora_path=lora_name`."""
        body = {"lora_name": lora_name, "lora_path": lora_path, "model": model}
        return self._call("/load_lora_adapter", body | {"load_inplace": load_inplace})

    def unload_lora_adapter(self, lora_name: str, *, model: str | None = None) -> Any:
        """Free an adapter, once the calls that are using it have finished."""
        return self._call("/unload_lora_adapter", {"lora_name": lora_name, "model": model})

    def flush_cache(self) -> Any:
        """Empty the prefix cache of every model, including the prefixes that have been saved."""
        return self._call("/flush_cache", {})

    def release_memory_occupation(
        self, tags: Sequence[str] | None = None, *, model: str | None = None
    ) -> Any:
        """Release "weights", "kv_cache" or by default both, for example for a training step."""
        return self._call("/release_memory_occupation", {"tags": tags, "model": model})

    def resume_memory_occupation(
        self, tags: Sequence[str] | None = None, *, model: str | None = None
    ) -> Any:
        """Undo a release. Weights that came from memory must then be sent again."""
        return self._call("/resume_memory_occupation", {"tags": tags, "model": model})

    def _check_keywords(self, path: str, parameters: Params) -> None:
        self._client.check_keywords(path, parameters)
        if parameters.get("stream"):
            raise RequestError("An Engine returns whole replies. To stream, use launch().")

    def _call(self, path: str, body: Params) -> Any:
        return self._thread.run(partial(self._client.call, path, body))

    def _call_each(
        self,
        path: str,
        bodies: Sequence[Params],
        is_single: bool,
        progress_bar: bool,
        return_errors: bool,
    ) -> list[Any]:
        if is_single and not return_errors:
            return [self._call(path, bodies[0])]
        replies: dict[int, Any] = {}
        work = partial(self._client.call_batch, path, bodies, replies, return_errors)
        with open_progress_bar(len(bodies), progress_bar and not is_single, unit="prompt") as bar:
            self._thread.run(work, lambda: bar.update(len(replies) - bar.n))
            bar.update(len(replies) - bar.n)
        return [replies[index] for index in range(len(bodies))]


def _as_list(items: Any) -> list[Any]:
    return list(items.tolist() if hasattr(items, "tolist") else items)


def _take_prompts(prompts: Any, parameters: dict[str, Any]) -> tuple[list[Any], bool]:
    """Return the prompts and whether one was given alone. Remove their key from `parameters`."""
    # SGLang's engine names the argument `prompt`.
    spellings = [prompts, *(parameters.pop(key, None) for key in ("prompt", "text", "input_ids"))]
    inputs = [value for value in spellings if value is not None]
    if len(inputs) != 1:
        raise RequestError("Give one of prompts, text and input_ids.")
    items = inputs[0] if isinstance(inputs[0], str | bytes) else _as_list(inputs[0])
    if isinstance(items, list) and not (items and isinstance(items[0], Integral)):
        return items, False
    return [items], True


def _encode_images(value: Any) -> Any:
    """Write each file's bytes and each Pillow image in `image_data` as base64."""
    if isinstance(value, list | tuple):
        return [_encode_images(item) for item in value]
    if hasattr(value, "getexif"):
        image = value.convert("RGB") if value.mode in ("CMYK", "YCbCr", "HSV", "F") else value
        image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=value.getexif())
        value = file.getvalue()
    return binascii.b2a_base64(value).decode() if isinstance(value, bytes) else value


def _prompt_bodies(prompts: list[Any], parameters: Params, is_single: bool) -> list[Params]:
    bodies = _per_prompt(parameters, len(prompts), is_single)
    return [
        body | {"text" if isinstance(prompt, str) else "input_ids": prompt}
        for prompt, body in zip(prompts, bodies, strict=True)
    ]


def _sample_count(body: Params) -> int:
    """Return the `n` that a body for /generate asks for, or 1 if that is not a valid value."""
    match body["sampling_params"]:
        case {"n": Integral() as count} if 1 <= int(count) <= limits.SAMPLES:
            return int(count)
    return 1


def _per_prompt(parameters: Params, count: int, is_single: bool) -> list[dict[str, Any]]:
    """Split the parameters into one body for each prompt, as `/generate` does for a batch."""
    lists = {
        key: value
        for key, value in parameters.items()
        if isinstance(value, list | tuple)
        and (key != "token_ids_logprob" or any(isinstance(ids, list) for ids in value))
    }
    for key, values in lists.items():
        if len(values) != count:
            raise RequestError(f"{key} has {len(values)} entries for {count} prompts.")
    if isinstance(rid := parameters.get("rid"), str) and not is_single:
        lists["rid"] = [f"{rid}_{index}" for index in range(count)]
    return [
        {**parameters, **{key: values[index] for key, values in lists.items()}}
        for index in range(count)
    ]
