"""A request is limited by what it expands to, and a large one is not built in memory whole."""

import dataclasses
import json
import random
import threading
import tracemalloc

import msgspec
import pytest

from server.frontend import limits
from server.frontend.errors import InvalidRequestError
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.tokenizer import Tokenizer
from server.http.bodies import decoding, encoding, validation
from server.http.protocols.generate.request import GenerateRequest
from tests.support.scripted import CONTEXT_LENGTH, error_of, events

SCORING = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
PARTS = [{"type": "text", "text": "a"}] * 60_000
STOPS = [f"{index:x<1024}" for index in range(32)]


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        ("/generate", {"input_ids": [1] * 8000, "sampling_params": {"n": 9}} | SCORING, "LOGPROBS"),
        (
            "/v1/completions",
            {"prompt": "a", "n": 9, "max_tokens": 8000, "logprobs": 128},
            "LOGPROBS",
        ),
        ("/v1/completions", {"prompt": ["a"] * 32, "n": 128, "max_tokens": 5000}, "OUTPUT_TOKENS"),
        ("/v1/completions", {"prompt": [[1] * 5000] * 32, "n": 128}, "PROMPT_TOKENS"),
        ("/v1/completions", {"prompt": "a", "n": 65, "stop": STOPS}, "SAMPLING_ENTRIES"),
        (
            "/v1/completions",
            {"prompt": ["a"] * 1024, "n": 4, "logit_bias": dict.fromkeys(range(4096), 1)},
            "SAMPLING_ENTRIES",
        ),
        ("/tokenize", {"prompt": "🙂" * (2**20 + 1)}, "TEXT_BYTES"),
        ("/tokenize", {"prompt": "1" * (2**20 + 2**16)}, "TEXT_TOKENS"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": PARTS}]},
            "JSON_OBJECTS",
        ),
        ("/generate", {"text": "a", "ignored": [[]] * 2**18}, "JSON_OBJECTS"),
        ("/generate", {"text": "a", "ignored": [0] * 2**21}, "JSON_VALUES"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_is_a_400_that_states_it(start, path, body, limit):
    server = start(max_queued_requests=4096)
    server.limit_steps(0)
    response = server.http.post(path, json=body, timeout=15)
    assert f"limit of {getattr(limits, limit):,} " in error_of(response, 400)["message"]
    assert not server.engine.submitted


def test_sequences_with_no_length_share_what_the_limits_leave(server, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUT_TOKENS", 1000)
    monkeypatch.setattr(limits, "LOGPROBS", 2000)
    sampling = [{"max_new_tokens": 100}, {"max_new_tokens": None, "n": 3}]
    server.generate(sampling, text=["a", "b"])
    server.generate(sampling, text=["a", "b"], return_logprob=True, top_logprobs_num=4)
    lengths = [submit.sampling.max_new_tokens for submit in server.engine.submitted]
    assert lengths == [100, 300, 300, 300, 100, 100, 100, 100]


def test_long_tokens_count_by_their_bytes(server, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUT_BYTES", 100)
    monkeypatch.setattr(limits, "DETOKENIZED_BYTES", 100)
    (token,) = server.say("</s>", then=())
    sampling = {"ignore_eos": True, "skip_special_tokens": False}
    assert server.generate(sampling | {"max_new_tokens": 25}).is_success
    for response in (
        server.generate(sampling | {"max_new_tokens": 26}),
        server.http.post("/detokenize", json={"tokens": [token] * 26}),
        server.http.post("/v1/completions", json={"prompt": [token] * 26, "echo": True}),
    ):
        assert "limit of 100 bytes" in error_of(response, 400)["message"]


def test_a_batch_shares_one_logit_bias(server):
    server.generate({"n": 2, "logit_bias": {"1": 1}}, text=["a", "b"])
    assert len({id(submit.sampling.logit_bias) for submit in server.engine.submitted}) == 1


def test_scoring_a_prompt_takes_little_memory(server):
    body = {"input_ids": [1] * 1200, "sampling_params": {"max_new_tokens": 0}} | SCORING
    server.generate()
    server.call(tracemalloc.start)  # on its thread: neither call is safe while another allocates
    try:
        with server.http.stream("POST", "/generate", json=body) as response:
            size = sum(map(len, response.iter_raw()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        server.call(tracemalloc.stop)
    assert (response.status_code, size > 1200 * 128 * 10) == (200, True)
    assert peak < 1200 * 128 * 60  # As Python objects, an entry takes over 200 bytes.


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": ["abcdefg", "é"], "return_text_in_logprobs": True} | SCORING),
        ("/v1/completions", {"prompt": ["abcdefg", "é"], "echo": True, "logprobs": 1}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "logprobs": True},
        ),
    ],
)
def test_a_reply_in_pieces_equals_one_made_whole(server, monkeypatch, path, body):
    def content(reply):
        for each in reply if isinstance(reply, list) else [reply]:
            each.pop("created", None)
            each.get("meta_info", {}).pop("e2e_latency", None)
        return reply

    server.say('a\0é"long answer')
    body = body | {"rid": "r"}
    whole = server.http.post(path, json=body)
    assert "content-length" in whole.headers
    monkeypatch.setattr(encoding, "_PIECE_ENTRIES", 2)
    monkeypatch.setattr(encoding, "PIECE_BYTES", 16)
    monkeypatch.setattr("server.http.bodies.replies._SIZED_REPLY_BYTES", 16)
    assert content(server.http.post(path, json=body).json()) == content(whole.json())
    if path == "/generate":
        last = {e.pop("index"): e for e in events(server.generate(**body, stream=True))}
        assert content([last[0], last[1]]) == content(whole.json())


def test_a_long_string_is_sent_in_pieces():
    value = {"text": "é" * encoding.PIECE_BYTES}
    pieces = list(encoding.encode(value))
    assert max(map(len, pieces)) == encoding.PIECE_BYTES
    assert json.loads(b"".join(pieces)) == value


def test_a_growing_array_is_cumulative_however_it_is_extended(monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE_ENTRIES", 3)
    monkeypatch.setattr(encoding, "PIECE_BYTES", 20)
    for seed in range(20):
        rng, array, expected = random.Random(seed), encoding.GrowingArray(), []
        for _ in range(6):
            items = rng.choices(range(100), k=rng.randrange(8))
            expected += items
            value = {"a": array.extend(encoding.lazy(items, len(items)))}
            assert json.loads(b"".join(encoding.encode(value))) == {"a": expected}


def random_json(rng, depth=0):
    if depth == 4 or rng.random() < 0.1 * depth:
        return rng.choice([0, -12345, 2**63, 1.5, None, True, {}, [], 'a,"[', 7, 7, 7, 7, 7])
    if rng.random() < 0.4:
        return rng.choices(range(1000), k=rng.randrange(12))
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {f"k{index}": item for index, item in enumerate(items)} if depth % 3 == 0 else items


def test_a_body_decodes_in_pieces_as_it_does_whole(monkeypatch):
    rng = random.Random(0)
    for _ in range(1000):
        monkeypatch.setattr(decoding, "_PIECE_BYTES", rng.randint(1, 20))
        text = json.dumps(random_json(rng), indent=rng.choice([None, 1])).encode() + b" "
        assert decoding.decode(text) == json.loads(text)
    for text in (b"[1,2,3,]", b"[1,2,,3]", b"[1,2 3]", b"[[1],[2,1e999]]", b"[1,2,3"):
        with pytest.raises(msgspec.DecodeError):
            decoding.decode(b'{"ids": %b, "padding": "to be longer than a piece"}' % text)


@pytest.mark.parametrize("ids", [[40000] * 60000, [[40000] * 20000] * 3], ids=["one", "batch"])
def test_no_single_call_decodes_many_ids(monkeypatch, ids):
    sizes = []

    def decode_whole(text, **options):
        sizes.append(0 if options else len(text))
        return msgspec.json.decode(text, **options)

    monkeypatch.setattr(decoding, "decode_whole", decode_whole)
    body = json.dumps({"input_ids": ids}).encode()
    assert validation.parse_body(body, GenerateRequest).input_ids == ids
    assert max(sizes) < 70000


@pytest.mark.parametrize("wrong", [True, 1.0, "1", None])
def test_a_wrong_id_in_a_long_prompt_is_named(server, wrong):
    reply = server.generate(input_ids=[[1], [1] * 3000 + [wrong]])
    assert error_of(reply, 400)["param"] == "input_ids[1][3000]"


def test_long_prompt_logprobs_arrive_in_pieces_and_stay_in_order(server):
    ids = [index % 250 for index in range(600)]  # three pieces, with 128 alternatives for each
    keys = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
    meta = server.generate(input_ids=ids, **keys).json()["meta_info"]
    assert meta["input_token_logprobs"][1:] == [[-token, token, None] for token in ids[1:]]


def test_punctuation_in_strings_is_not_counted_as_values(monkeypatch):
    monkeypatch.setattr(limits, "JSON_VALUES", 5)
    monkeypatch.setattr(limits, "JSON_OBJECTS", 6)
    rng = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(validation, "_SCAN_BYTES", rng.randint(1, 9))
        texts = ["".join(rng.choices('\\",[{\n', k=rng.randrange(9))) for _ in range(5)]
        validation.check_value_counts(json.dumps(texts).encode())
        for extra in ([*texts, 0], [texts]):
            with pytest.raises(InvalidRequestError):
                validation.check_value_counts(json.dumps(extra).encode())


def test_an_ordinary_prompt_does_not_wait_behind_huge_ones(server, monkeypatch):
    entered, leave, encode = threading.Semaphore(0), threading.Event(), Tokenizer.encode

    def held_encode(self, text, **options):
        if len(text) < CONTEXT_LENGTH:
            return encode(self, text, **options)
        entered.release()
        leave.wait(60)
        return [1]

    monkeypatch.setattr(Tokenizer, "encode", held_encode)
    body = {"prompt": "a" * 2**19}
    huge = [server.in_background(server.http.post, "/tokenize", json=body) for _ in range(3)]
    try:
        assert entered.acquire(timeout=60)
        assert server.generate(text="a" * 5000).is_success
        assert not entered.acquire(timeout=0.2)  # Huge ones take turns, which bounds their memory.
    finally:
        leave.set()
    assert all(each.result().is_success for each in huge)


def test_probes_answer_while_a_template_runs_away(start, byte_tokenizer, monkeypatch):
    source = "{% if messages[0].content == 'go' %}{{ 9 ** (9 ** 9) }}{% endif %}{{ messages }}"
    template = ChatTemplate(source, "test", {})
    server = start(dataclasses.replace(byte_tokenizer, chat_template=template))
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 1)

    def chat(text):
        body = {"messages": [{"role": "user", "content": text}]}
        return server.http.post("/v1/chat/completions", json=body)

    runaway = server.in_background(chat, "go")
    while not runaway.done():
        assert server.http.get("/livez").is_success
        assert chat("other").is_success
    assert "limit of 1 s" in error_of(runaway.result(), 400)["message"]
