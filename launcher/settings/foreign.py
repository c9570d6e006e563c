"""Handles the flags and config keys that we lack: vLLM's, SGLang's and misspelt ones.

Another server's flag is accepted if it asks for what this server does anyway.
"""

from collections.abc import Iterable
from typing import NamedTuple

from launcher.settings.option import BOOLEANS
from server.errors import UsageError


class Foreign(NamedTuple):
    names: str  # separated by spaces
    accepted: str  # separated by spaces; "true" or "false" for a flag that takes no value
    remedy: str = ""  # shown if the value is not accepted


ANY = "any value"
_REPLICAS = "Start one server for each replica, with its own --port and --base-gpu-id."

# fmt: off
FOREIGN = (
    # Parallelism
    Foreign("dp_size dp data_parallel_size", "1", _REPLICAS),
    Foreign("pp_size pipeline_parallel_size", "1", "Split the model with --tp-size."),
    Foreign("ep_size ep expert_parallel_size", "1", "Split the model with --tp-size."),
    Foreign("enable_expert_parallel enable_dp_attention", "false",
            "Split the model with --tp-size."),
    Foreign("distributed_executor_backend", "mp uni", "Leave it out: ranks are child processes."),
    Foreign("master_addr master_port", "", "Use --dist-init-addr HOST:PORT."),
    Foreign("headless", "false", "Leave it out: a node other than 0 answers only probes."),
    Foreign("disable_custom_all_reduce", "true", "Leave it out: there is no custom all-reduce."),
    # Memory and scheduling
    Foreign("kv_cache_dtype", "auto", "The KV pool has the type of --dtype."),
    Foreign("page_size block_size", "16", "Leave it out: a page holds 16 tokens."),
    Foreign("swap_space", ANY),
    Foreign("enable_chunked_prefill", "true", "Use --chunked-prefill-size -1."),
    Foreign("enable_mixed_chunk async_scheduling enable_priority_scheduling", "true",
            "Leave it out: it is always on."),
    Foreign("schedule_policy", "fcfs",
            "Leave it out: the queue is in order of priority, and then of arrival."),
    Foreign("compilation_config optimization_level", "0 1 2 3",
            "Nothing is compiled. Limit the graphs with --cuda-graph-max-bs or --enforce-eager."),
    Foreign("skip_server_warmup", "true", "Leave it out: no warm-up request is ever sent."),
    Foreign("enable_sleep_mode enable_memory_saver", "true",
            "To forbid releasing memory, leave out --admin-api-key and --enable-admin-routes."),
    # The model
    Foreign("tokenizer_mode", "auto hf", "Give --tokenizer-path a folder with a tokenizer.json."),
    Foreign("config_format", "auto hf", "--load-format mistral reads params.json."),
    Foreign("model_impl", "auto", "Leave it out: there is one implementation of each family."),
    Foreign("generation_config", "auto", "Send the sampling parameters with each request."),
    Foreign("sampling_defaults", "model", "Send the sampling parameters with each request."),
    Foreign("override_generation_config preferred_sampling_params", "",
            "Put the values in the model's generation_config.json."),
    Foreign("rope_theta", "", """Use --hf-overrides '{"rope_theta": ...}'."""),
    Foreign("hf_token", "", "Set the variable HF_TOKEN."),
    # Adapters
    Foreign("max_cpu_loras", ANY),
    Foreign("lora_dtype", "auto", "Adapters have the type of --dtype."),
    Foreign("lora_backend", "triton csgmv", "Leave it out: each device has one set of kernels."),
    Foreign("lora_eviction_policy", "lru", "Leave it out: the least recently used adapter goes."),
    Foreign("fully_sharded_loras", "false", "Leave it out: an adapter is split as its layer is."),
    # Speculation
    Foreign("speculative_eagle_topk", "1", "Leave it out: a draft is a chain, not a tree."),
    Foreign("speculative_num_steps", "",
            "Leave it out: the number adapts, up to --speculative-num-draft-tokens."),
    Foreign("speculative_config", "",
            "Use --speculative-algorithm NGRAM, STANDALONE or NEXTN (MTP)."),
    # The API and the log
    Foreign("enable_auto_tool_choice", "true", 'Send tool_choice "none" with a request.'),
    Foreign("enable_reasoning", "true", "Use --reasoning-parser none."),
    Foreign("guided_decoding_backend grammar_backend", "auto guidance llguidance",
            "Leave it out: grammars run on llguidance."),
    Foreign("chat_template_content_format", "auto string",
            "Leave it out: a template gets each message's text as a string."),
    Foreign("default_chat_template_kwargs", "", "Send chat_template_kwargs with each request."),
    Foreign("stream_interval", "1", "Leave it out: tokens are sent as they come."),
    Foreign("enable_cache_report enable_prompt_tokens_details", "true",
            "Leave it out: usage always counts the cached tokens."),
    Foreign("disable_log_requests disable_log_stats", "true",
            "No prompt is logged, and the figures are at /metrics."),
    Foreign("enable_log_requests log_requests", "false", "Leave it out: no prompt is logged."),
    Foreign("uvicorn_log_level log_level_http", "info",
            "Use --disable-access-log, or --log-level for the whole log."),
    Foreign("enable_request_id_headers", "true", "Leave it out: X-Request-Id is always sent."),
    Foreign("allowed_methods allowed_headers", '* ["*"]',
            "Leave it out: an origin in --allowed-origins may use any."),
    Foreign("allow_credentials", "false", "Send the key in the Authorization header."),
    Foreign("ssl_cert_reqs", "", "Leave it out: --ssl-ca-certs requires client certificates."),
    Foreign("ssl_keyfile_password", "", "Decrypt the key with `openssl pkey`."),
    Foreign("enable_ssl_refresh", "false", "Restart the server to load a new certificate."),
    Foreign("enable_trace", "", "Leave it out: --otlp-traces-endpoint turns traces on."),
)
# fmt: on
_BY_NAME = {name: row for row in FOREIGN for name in row.names.split()}


def check_flag(
    typed: str, name: str, text: str | None, following: str | None, known: Iterable[str]
) -> bool:
    """Accept or refuse an unknown flag. Return True if the following word was its value.

    `text` is the value after an `=`, if there was one.
    """
    if name not in _BY_NAME and _is_switch(name.removeprefix("no_")) and text is None:
        _check(typed, name.removeprefix("no_"), "false", typed)
        return False
    if name not in _BY_NAME:
        raise UsageError(f"There is no flag {typed}. {_hint(name, known, '--')}")
    if text is None and _is_switch(name) and (following or "").lower() not in ("true", "false"):
        _check(typed, name, "true", typed)
        return False
    if (value := following if text is None else text) is None:
        raise UsageError(f"{typed}: expected one argument.")
    _check(typed, name, value, f"{typed} {value}")
    return text is None


def check_key(key: str, text: str | None, known: Iterable[str]) -> None:
    """Accept or refuse an unknown key of the config file. `text` is None for a null value."""
    name = key.replace("-", "_")
    if name not in _BY_NAME:
        raise UsageError(f"there is no key {key!r}. {_hint(name, known, '')}")
    if text is not None:
        _check(key, name, text, f"{key}: {text}")


def _is_switch(name: str) -> bool:
    return name in _BY_NAME and _BY_NAME[name].accepted in ("true", "false")


def _check(typed: str, name: str, text: str, asked: str) -> None:
    row, value = _BY_NAME[name], text.lower()
    if _is_switch(name) and value in BOOLEANS:
        value = str(BOOLEANS[value]).lower()
    if row.accepted != ANY and value not in row.accepted.split():
        # If no value is accepted, leave the value out of the message: it may be a secret.
        raise UsageError(f"{asked if row.accepted else typed} is not supported. {row.remedy}")


def _hint(name: str, known: Iterable[str], prefix: str) -> str:
    for candidate in (*known, *_BY_NAME):
        if _is_misspelling(name.lower().strip("_").split("_"), candidate.split("_")):
            return f"Did you mean {prefix}{candidate.replace('_', '-')}?"
    return "See launch-server --help."


def _is_misspelling(typed: list[str], words: list[str]) -> bool:
    """Compare two names word by word, so that `dp_size` is not taken for a typo of `tp_size`."""
    if "".join(typed) == "".join(words):
        return True
    differing = [pair for pair in zip(typed, words, strict=False) if pair[0] != pair[1]]
    return len(typed) == len(words) and len(differing) == 1 and _is_typo(*differing[0])


def _is_typo(typed: str, word: str) -> bool:
    """Return True if `typed` is `word` cut short, or is one edit or one swap away from it."""
    if min(len(typed), len(word)) < 3 or max(len(typed), len(word)) < 4:  # It is an acronym.
        return False
    if word.startswith(typed):
        return True
    same = next((i for i, (a, b) in enumerate(zip(typed, word, strict=False)) if a != b), len(word))
    a, b = typed[same:], word[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a == b[1::-1] + b[2:]
