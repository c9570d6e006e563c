"""The requests that surface.py sends, as pairs of a label and a body.

A label is a method, a path, and words that tell it from other requests to that path. The records
refer to the labels, so add requests here, and do not change or remove any.
"""

SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.01,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {"40": 100},
    "stop": ["never"],
    "stop_token_ids": [0],
    "no_stop_trim": False,
    "ignore_eos": True,
    "skip_special_tokens": True,
    "n": 1,
}
GENERATE = {
    "text": "Hello",
    "sampling_params": SAMPLING | {"max_new_tokens": 2, "min_new_tokens": 1, "sampling_seed": 1},
    "rid": "mine",
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 1,
    "return_text_in_logprobs": True,
}
OPENAI = SAMPLING | {"model": "any", "seed": 1, "min_tokens": 1, "rid": "mine", "user": "me"}
COMPLETION = OPENAI | {"prompt": "Hello", "max_tokens": 2, "logprobs": 1, "echo": True}
CHAT = OPENAI | {
    "messages": [{"role": "developer", "content": [{"type": "text", "text": "Hello"}]}],
    "max_completion_tokens": 2,
    "logprobs": True,
    "top_logprobs": 1,
    "add_generation_prompt": True,
    "chat_template_kwargs": {"enable_thinking": False},
}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
STOPPED = {"input_ids": [[1]], "sampling_params": SAMPLING | {"stop_token_ids": [40]}}
PROBES = ("/livez", "/readyz", "/ready", "/health", "/health_generate", "/startup")
INFORMATION = ("/model_info", "/get_model_info", "/server_info", "/get_server_info")

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Look up the weather."}
CONVERSATIONS = {
    "/v1/chat/completions": {
        "messages": HELLO,
        "tools": [{"type": "function", "function": WEATHER | {"parameters": CITY}}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "/v1/responses": {
        "input": HELLO,
        "instructions": "Be brief.",
        "max_output_tokens": 100,
        "tools": [WEATHER | {"type": "function", "parameters": CITY}],
        "reasoning": {"effort": "low"},
        "metadata": {"user": "me"},
    },
    "/v1/messages": {
        "messages": HELLO,
        "system": "Be brief.",
        "max_tokens": 100,
        "stop_sequences": ["never"],
        "tools": [WEATHER | {"input_schema": CITY}],
        "thinking": {"type": "enabled"},
    },
}
SCHEDULING = {"priority": 1, "cache_salt": "mine", "extra_key": "mine"}


def one_model_requests(folder):
    for path in (*PROBES, *INFORMATION, "/v1/models", "/v1/models/tiny", "/flush_cache"):
        yield f"GET {path}", None
    yield "POST /generate", GENERATE
    # Tokens that are ready together share an event, so a short stream may have only its last.
    long = GENERATE["sampling_params"] | {"max_new_tokens": 500}
    yield "POST /generate stream", GENERATE | {"stream": True, "sampling_params": long}
    yield "POST /generate batch", STOPPED
    yield "POST /generate refused", {"text": ""}
    yield "POST /v1/completions", COMPLETION
    yield "POST /v1/completions stream", COMPLETION | STREAM
    yield "POST /v1/chat/completions", CHAT
    yield "POST /v1/chat/completions stream", CHAT | STREAM
    yield "POST /tokenize", {"prompt": "Hello", "add_special_tokens": False}
    yield "POST /detokenize", {"tokens": [40], "skip_special_tokens": True}
    yield "POST /abort_request", {"rid": "mine", "abort_all": True}
    yield "POST /flush_cache", {}
    yield "POST /update_weights_from_disk", {"model_path": str(folder)}
    yield "POST /update_weights_from_disk refused", {"model_path": str(folder / "nothing")}
    yield "POST /release_memory_occupation", {}
    yield "GET /readyz asleep", None
    yield "POST /resume_memory_occupation", {}


def conversation_requests():
    """Yield requests to which the `speller` model replies with reasoning, a tool call or text."""
    for path, body in CONVERSATIONS.items():
        call = body | {"model": "speller", "temperature": 0}
        text = {key: value for key, value in call.items() if "tool" not in key}
        for kind, request in {"call": call, "text": text}.items():
            yield f"POST {path} {kind}", request
            yield f"POST {path} {kind} stream", request | {"stream": True}
        yield f"POST {path} refused", {"model": "speller"}
    yield "POST /v1/messages/count_tokens", {"model": "speller", "messages": HELLO}
    for name, value in {"regex": "[ab]{2}", "json_schema": '{"enum": [1]}'}.items():
        body = {"model": "speller", "text": "Hello", "sampling_params": {name: value}}
        yield f"POST /generate {name}", body | SCHEDULING


def pooling_requests():
    embed = SCHEDULING | {"model": "embedder", "dimensions": 8, "prompt_name": "query"}
    yield "POST /v1/embeddings", embed | {"input": ["Hello"], "truncate_prompt_tokens": 4}
    yield "POST /v1/embeddings base64", embed | {"input": "Hello", "encoding_format": "base64"}
    yield "POST /encode", embed | {"text": "Hello"}
    rerank = {"model": "reranker", "query": "Hello", "documents": ["Hi", {"text": "Bye"}]}
    rerank |= {"top_n": 1, "return_documents": True, "max_tokens_per_doc": 8}
    yield "POST /v1/rerank", rerank
    yield "POST /v2/rerank", rerank


def several_models_requests(folder, adapter):
    tiny = {"model": "tiny"}
    for prefix in ("", "/v1"):
        named = tiny | {"lora_name": "tuned"}
        yield f"POST {prefix}/load_lora_adapter", named | {"lora_path": str(adapter)}
        yield "POST /generate adapter", GENERATE | tiny | {"lora_path": "tuned"}
        yield "POST /v1/completions adapter", COMPLETION | {"model": "tiny:tuned"}
        yield "GET /v1/models adapter", None
        yield f"POST {prefix}/unload_lora_adapter", named
    update = tiny | {"model_path": str(folder), "weight_version": "2", "abort_all_requests": True}
    yield "POST /update_weights_from_disk several", update
    yield "POST /generate unknown-model", GENERATE | {"model": "nothing"}
    for path in ("/readyz", "/startup", "/model_info?model=tiny", "/server_info"):
        yield f"GET {path} several", None
    yield "POST /release_memory_occupation several", tiny
    yield "POST /resume_memory_occupation several", tiny
