"""`Engine`: generation from Python, with no port and no event loop of the caller's."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Self

from launcher.api import open_service, refuse_jobs
from launcher.lifecycle.service_thread import ServiceThread
from launcher.settings.fields import Settings
from server.errors import LaunchError, RequestError, UsageError

Params = Mapping[str, Any]

_SERVER_SETTINGS = frozenset(
    {"host", "port", "api_key", "admin_api_key", "allowed_origins", "incremental_streaming_output"}
    | {"disable_access_log"}
)
_CHAT_SPELLINGS = {
    "max_new_tokens": "max_completion_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
}


class Engine:
    """A verified model, ready once this is made. Any thread may call it, and calls share batches.

    Each method runs the route of its name, in this process. A request that the route would refuse
    raises `RequestError`, and any other failure `LaunchError`. Ctrl-C ends the call's requests.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        """Takes the keywords of `Settings`, other than those of the HTTP server."""
        if names := sorted(_SERVER_SETTINGS & settings.keys()):
            raise UsageError(f"An Engine has no HTTP server, so no {names[0]}. launch() has one.")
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
        weakref.finalize(self, thread.stop, drain=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Ends the ranks, and the calls of other threads. It may be called again."""
        self._thread.close()

    def generate(
        self,
        prompts: str | Iterable[Any] | None = None,
        sampling_params: Params | Sequence[Params] | None = None,
        *,
        progress_bar: bool = True,
        **parameters: Any,
    ) -> Any:
        """Continues a text or a list of token ids, or any number of them. Replies are in order.

        The keywords and the replies are `/generate`'s. A list gives each prompt its own value.
        """
        from server.http.routes.generate import GenerateRequest

        # `prompt` is the keyword of SGLang's engine.
        given = [prompts, *(parameters.pop(key, None) for key in ("prompt", "text", "input_ids"))]
        _check_keywords(parameters, GenerateRequest)
        given = [each for each in given if each is not None]
        if len(given) != 1:
            raise RequestError("Give one of prompts, text and input_ids.")
        items = given[0] if isinstance(given[0], str | bytes) else _as_list(given[0])
        parameters["sampling_params"] = sampling_params
        is_one = not isinstance(items, list) or bool(items and isinstance(items[0], Integral))
        batch = [items] if is_one else items
        bodies = (
            own | {"text" if isinstance(prompt, str) else "input_ids": prompt}
            for prompt, own in zip(batch, _split(parameters, len(batch), is_one), strict=True)
        )
        if is_one:
            return self._post("/generate", next(bodies))
        replies = self._post_each("/generate", list(bodies), progress_bar)
        return [each for reply in replies for each in (reply if type(reply) is list else [reply])]

    def chat(
        self,
        messages: Iterable[Any],
        sampling_params: Params | Sequence[Params] | None = None,
        *,
        progress_bar: bool = True,
        **parameters: Any,
    ) -> Any:
        """Answers a conversation, or any number of them. Replies are in order.

        The keywords and the replies are those of `/v1/chat/completions`. `sampling_params` is
        spelled as for `generate`.
        """
        from server.http.routes.chat import ChatRequest

        items = _as_list(messages)
        is_one = bool(items) and isinstance(items[0], Mapping | str)
        batch = [items] if is_one else items
        own = {"sampling_params": sampling_params, "rid": parameters.pop("rid", None)}
        bodies = []
        for chat, body in zip(batch, _split(own, len(batch), is_one), strict=True):
            sampling = body.pop("sampling_params") or {}
            body |= {_CHAT_SPELLINGS.get(key, key): value for key, value in sampling.items()}
            bodies.append(body | parameters | {"messages": chat})
            _check_keywords(bodies[-1], ChatRequest)
        if is_one:
            return self._post("/v1/chat/completions", bodies[0])
        return self._post_each("/v1/chat/completions", bodies, progress_bar)

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | int | None = None,
        abort_all_requests: bool = False,
        model: str | None = None,
    ) -> Any:
        """Swaps in another checkpoint of the same config. If it is refused, the old one stays."""
        body = {"weight_version": weight_version, "abort_all_requests": abort_all_requests}
        return self._post(
            "/update_weights_from_disk", body | {"model_path": model_path, "model": model}
        )

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], *, model: str | None = None
    ) -> Any:
        """Reads and verifies an adapter, which `lora_path=lora_name` then selects in a call."""
        body = {"lora_name": lora_name, "lora_path": lora_path, "model": model}
        return self._post("/load_lora_adapter", body)

    def unload_lora_adapter(self, lora_name: str, *, model: str | None = None) -> Any:
        """Frees an adapter. Calls that are using it run to their end."""
        return self._post("/unload_lora_adapter", {"lora_name": lora_name, "model": model})

    def release_memory_occupation(self, *, model: str | None = None) -> Any:
        """Gives back the memory of the weights and the KV pool, as for a training step."""
        return self._post("/release_memory_occupation", {"model": model})

    def resume_memory_occupation(self, *, model: str | None = None) -> Any:
        """Loads and verifies the model again."""
        return self._post("/resume_memory_occupation", {"model": model})

    def _post(self, path: str, body: Params) -> Any:
        from server.http.local import RefusedError

        try:
            return self._thread.run(partial(self._thread.service.client.post, path, body))
        except RefusedError as refusal:
            raise (RequestError if refusal.status < 500 else LaunchError)(str(refusal)) from None

    def _post_each(self, path: str, bodies: Sequence[Params], progress_bar: bool) -> list[Any]:
        from server.http.local import RefusedError

        replies: dict[int, Any] = {}
        work = partial(self._thread.service.client.post_each, path, bodies, replies.__setitem__)
        try:
            with _bar(len(bodies), progress_bar) as bar:
                self._thread.run(work, lambda: bar.update(len(replies) - bar.n))
                bar.update(len(replies) - bar.n)
        except RefusedError as refusal:
            if refusal.status == 503:  # no one prompt is the cause
                raise LaunchError(str(refusal)) from None
            error = RequestError(f"Prompt {refusal.index}: {refusal}")
            error.index, error.replies = refusal.index, replies
            raise error from None
        return [replies[index] for index in range(len(bodies))]


def _as_list(items: Any) -> list[Any]:
    return list(items.tolist() if hasattr(items, "tolist") else items)


def _check_keywords(parameters: Params, schema: Any) -> None:
    """The routes ignore a key that they do not know, which in a script is a mistake."""
    for key in parameters:
        if key not in schema.model_fields and key not in schema.unsupported:
            where = " Sampling settings go in sampling_params." * (
                "sampling_params" in schema.model_fields
            )
            raise RequestError(f"There is no parameter {key}.{where}")
    if parameters.get("stream"):
        raise RequestError("An Engine gives whole replies. To stream, use launch().")


def _split(parameters: Params, count: int, is_one: bool) -> Iterator[dict[str, Any]]:
    """Each prompt's own parameters, by `/generate`'s rules for a batch."""
    lists = {
        key: value
        for key, value in parameters.items()
        if isinstance(value, list | tuple)
        and (key != "token_ids_logprob" or any(isinstance(each, list) for each in value))
    }
    for key, values in lists.items():
        if len(values) != count:
            raise RequestError(f"{key} has {len(values)} entries for {count} prompts.")
    if isinstance(rid := parameters.get("rid"), str) and not is_one:
        lists["rid"] = [f"{rid}_{index}" for index in range(count)]
    for index in range(count):
        yield {**parameters, **{key: values[index] for key, values in lists.items()}}


def _bar(total: int, is_shown: bool) -> Any:
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # or a thread would outlive the engine

    Bar.set_lock(threading.RLock())  # the default one can start a process
    return Bar(total=total, unit="prompt", miniters=1, disable=not (is_shown and total))
