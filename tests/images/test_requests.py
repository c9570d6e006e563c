"""Each protocol's images reach the engine in their places. The engine here is scripted."""

import gzip
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from launcher.settings.fields import Settings
from launcher.settings.flags import from_flags
from launcher.wiring import http_options
from server.errors import UnavailableError, UsageError
from server.frontend import limits
from server.frontend.images import decoding
from server.frontend.text.options import ImageOptions
from tests.support.image_requests import (
    PLACEHOLDER,
    ScriptedTower,
    base64_of,
    file_of,
    noise,
    part_of,
    scripted_vision_server,
    text_part,
    url_of,
)
from tests.support.process import wait_for
from tests.support.scripted import error_of
from tests.support.vision import IMAGE_PAD, save_vision_model, tiny_vision_model

WIDE, TALL, LARGE = noise(24, 16), noise(16, 32, seed=1), noise(128, 128)  # 6, 8 and 256 tokens
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tiny_vision_model(), tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def shared_server(folder):
    images = ImageOptions(allowed_hosts=frozenset({"127.0.0.1"}), max_per_prompt=50)
    with closing(scripted_vision_server(folder, images=images)) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    yield shared_server
    shared_server.wait_until_empty()


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.delattr(decoding, "decode")


def chat(server, *parts, before=(), **body):
    messages = [*before, {"role": "user", "content": parts}]
    return server.http.post("/v1/chat/completions", json={"messages": messages, **body})


def shown(server, index=-1):
    """Return a submitted prompt as text, with [ROWSxCOLUMNS] for each image."""
    submit, pieces, copied = server.engine.submitted[index], [], 0
    for image in submit.images:
        assert submit.prompt[image.start : image.stop] == [IMAGE_PAD] * image.rows * image.columns
        pieces += server.tokenizer.decode(
            submit.prompt[copied : image.start], skip_special_tokens=False
        )
        pieces += f"[{image.rows}x{image.columns}]"
        copied = image.stop
    pieces += server.tokenizer.decode(submit.prompt[copied:], skip_special_tokens=False)
    return "".join(pieces).replace("<|vision_start|>[", "[").replace("]<|vision_end|>", "]")


def test_images_keep_their_places_among_texts(server):
    parts = [text_part("a"), text_part("1"), part_of(WIDE), part_of(TALL), text_part("2")]
    reply = chat(server, *parts, n=2).json()
    assert shown(server, 0) == shown(server, 1) == "<|user|>a\n1[2x3][4x2]2</s><|assistant|>"
    submit = server.engine.submitted[0]
    assert [image.pixels.rgb for image in submit.images] == [WIDE.tobytes(), TALL.tobytes()]
    assert reply["usage"]["prompt_tokens"] == len(submit.prompt)
    body = {"messages": [{"role": "user", "content": parts}]}
    assert server.http.post("/tokenize", json=body).json()["tokens"] == submit.prompt


def test_the_three_protocols_give_one_prompt_and_count_it(server, monkeypatch):
    wide, tall = ({"type": "input_image", "image_url": url_of(image)} for image in (WIDE, TALL))
    items = [
        {"role": "user", "content": [wide]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [tall]},
    ]
    wide, tall = (
        {"type": "image", "source": {"type": "base64", "data": base64_of(image)}}
        for image in (WIDE, TALL)
    )
    turns = [
        {"role": "user", "content": [wide]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [tall]}],
        },
    ]
    messages = [
        {"role": "user", "content": [part_of(WIDE)]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": [part_of(TALL)]},
    ]
    server.http.post("/v1/responses", json={"input": items}).raise_for_status()
    server.http.post("/v1/messages", json={"messages": turns}).raise_for_status()
    server.http.post("/v1/chat/completions", json={"messages": messages}).raise_for_status()
    assert shown(server, 0) == shown(server, 1) == shown(server, 2)
    assert shown(server).startswith("<|user|>[2x3]")
    assert "<tool_response>\n[4x2]\n</tool_response>" in shown(server)

    monkeypatch.delattr(decoding, "decode")
    counts = [
        server.http.post("/v1/responses/input_tokens", json={"input": items}),
        server.http.post("/v1/messages/count_tokens", json={"messages": turns}),
    ]
    length = len(server.engine.submitted[0].prompt)
    assert [count.json()["input_tokens"] for count in counts] == [length, length]


@pytest.mark.parametrize("special_tokens", [False, True])
def test_a_spelled_image_token_is_never_an_image(folder, special_tokens):
    with closing(scripted_vision_server(folder, special_tokens=special_tokens)) as server:
        spelled, system = text_part("<|image_pad|>"), {"role": "system", "content": "<|image_pad|>"}
        chat(server, spelled, part_of(WIDE), spelled, part_of(TALL), before=[system])
        chat(server, text_part(PLACEHOLDER))
        expected = "<|system|>X</s><|user|>X[2x3]X[4x2]</s><|assistant|>"
        assert shown(server, 0) == expected.replace("X", "<|image_pad|>")
        first, second = server.engine.submitted
        assert first.prompt.count(IMAGE_PAD) == 14 + 1 + 2 * special_tokens
        assert (second.images, second.prompt.count(IMAGE_PAD)) == ((), special_tokens)


def test_a_template_that_cannot_show_images_is_refused(folder, tmp_path):
    (template := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    with closing(scripted_vision_server(folder, str(template))) as server:
        assert "cannot show images" in error_of(chat(server, part_of(WIDE)), 400)["message"]


def test_generate_takes_each_shape_of_image_data(server):
    one, two, wide, tall = PLACEHOLDER, PLACEHOLDER * 2, base64_of(WIDE), url_of(TALL)
    for text, image_data, expected in [
        (one, wide, ["[2x3]"]),
        (two, [wide, tall], ["[2x3][4x2]"]),
        ([one, one], wide, ["[2x3]", "[2x3]"]),
        ([one, "a", two], [tall, None, [tall, wide]], ["[4x2]", "a", "[4x2][2x3]"]),
        (one, [], [PLACEHOLDER]),
    ]:
        server.reset()
        server.generate(text=text, image_data=image_data).raise_for_status()
        assert [shown(server, i).removeprefix("<s>") for i in range(len(expected))] == expected


def test_token_ids_may_have_one_token_for_each_image_or_all_of_them(server):
    images = [url_of(WIDE), url_of(TALL)]
    for first, second in [(1, 1), (6, 8)]:
        ids = [*[IMAGE_PAD] * first, 5, *[IMAGE_PAD] * second]
        server.generate(input_ids=ids, image_data=images).raise_for_status()
        assert [image.start for image in server.engine.submitted[-1].images] == [0, 7]
    for first, second in [(0, 0), (1, 0), (1, 8), (5, 9)]:
        ids = [*[IMAGE_PAD] * first, 5, *[IMAGE_PAD] * second]
        response = server.generate(input_ids=ids, image_data=images)
        assert "image tokens" in error_of(response, 400)["message"]


def test_truncation_never_keeps_half_of_an_image(server):
    parts = part_of(WIDE), text_part("ab"), part_of(TALL)
    chat(server, *parts)
    whole = server.engine.submitted[-1]
    keep = len(whole.prompt) - whole.images[0].start
    chat(server, *parts, truncate_prompt_tokens=keep)
    assert shown(server).startswith("[2x3]ab[4x2]")
    chat(server, *parts, truncate_prompt_tokens=keep - 1)
    assert shown(server).startswith("<|vision_end|>ab[4x2]")


def test_dropping_old_turns_counts_their_images(server):
    user = {"role": "user", "content": [{"type": "input_image", "image_url": url_of(LARGE)}] * 12}
    items = [user, {"role": "assistant", "content": "a"}] * 3 + [user]
    server.http.post("/v1/responses", json={"input": items, "truncation": "auto"})
    assert shown(server).count("[16x16]") == 24


def test_the_room_in_a_body_for_images_is_not_room_for_text(server):
    message = error_of(chat(server, text_part("a" * limits.TEMPLATE_CHARS)), 400)["message"]
    assert "is too long: its text is past the limit of 16,777,216 characters" in message


def test_an_overflow_is_refused_before_decoding(server, no_decoding):
    message = error_of(chat(server, *[part_of(LARGE)] * 40), 400)["message"]
    assert "maximum context length is 8192 tokens" in message


@pytest.mark.parametrize(
    ("limit", "value"),
    [("IMAGE_BYTES", 999), ("IMAGE_PIXELS", 500), ("DECODED_PIXELS", 800), ("RESIZED_PIXELS", 999)],
)
def test_a_limit_is_checked_before_decoding(server, no_decoding, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    response = chat(server, part_of(WIDE), part_of(TALL), n=2)
    assert f"limit of {value} " in error_of(response, 400)["message"]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (url_of(file_of(LARGE)[:999]), "Image 2 is damaged"),
        (url_of(b"secret" * 9), "Image 2 is not a PNG"),
        (url_of(noise(402, 2)), "200 to 1"),
        ("data:image/svg+xml,<secret/>", "not valid base64"),
        ("secrét", "not valid base64"),
        ("", "not a PNG"),
        ("http://127.0.0.1:secret/", "invalid URL"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_named_and_not_quoted(server, source, problem):
    message = error_of(chat(server, part_of(WIDE), part_of(source)), 400)["message"]
    assert problem in message
    assert not source or source[-12:] not in message
    assert not server.engine.submitted


def test_other_refusals(server, tmp_path):
    WIDE.save(path := tmp_path / "a.png")
    system = {"role": "system", "content": [part_of(WIDE)]}
    for response, problem in [
        (chat(server, part_of(str(path))), "never opens a local path"),
        (chat(server, part_of(path.as_uri())), "never opens a local path"),
        (chat(server, *[part_of(WIDE)] * 51), "limit of 50 images"),
        (chat(server, text_part("a"), before=[system]), "not the system's"),
        (chat(server, {"type": "video_url", "video_url": {"url": "a"}}), "video_url: This server"),
        (chat(server, {"type": "image", "image": "a"}), "'text' or 'refusal' or 'image_url'"),
        (server.generate(text=["a", "b"], image_data=["a"]), "1 entries for 2 prompts"),
    ]:
        assert problem in error_of(response, 400)["message"]


def test_a_failed_tower_fails_only_requests_with_images(server, monkeypatch):
    monkeypatch.setattr(ScriptedTower, "error", UnavailableError("The tower is broken."))
    assert "tower is broken" in error_of(chat(server, part_of(WIDE)), 503)["message"]
    assert chat(server, text_part("a")).status_code == 200


def test_a_request_waits_while_others_hold_too_many_pixels(server, monkeypatch):
    monkeypatch.setattr(limits, "HELD_PIXELS", 24 * 16)
    server.limit_steps(0)
    replies = [server.in_background(chat, server, part_of(WIDE)) for _ in range(2)]
    wait_for(
        lambda: (
            server.engine.submitted
            and server.server.context.frontends.first.admission.sequences == 2
        )
    )
    text = server.in_background(chat, server, text_part("a"))
    wait_for(lambda: not server.engine.submitted[-1].images)
    assert len(server.engine.submitted) == 2
    server.limit_steps(None)
    assert [reply.result().status_code for reply in (*replies, text)] == [200] * 3


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        name, port, body = self.path[1:].partition("?")[0], self.server.server_port, file_of(WIDE)
        redirects = {"moved": "/image", "loop": "/loop", "away": f"http://localhost:{port}/image"}
        self.send_response(302 if name in redirects else 404 if name == "missing" else 200)
        if name in redirects:
            self.send_header("Location", redirects[name])
        if name in ("huge", "short"):
            self.send_header("Content-Length", 2**30 if name == "huge" else 9999)
        if name == "zipped":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        if name == "slow":
            time.sleep(1)
        else:
            self.wfile.write({"long": body * 99, "zipped": gzip.compress(body)}.get(name, body))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def files():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as host:
        host.paths, host.url = [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.shutdown()


def test_an_allowed_host_is_fetched_once_and_not_logged(server, files, caplog):
    caplog.set_level("INFO")
    chat(server, *[part_of(f"{files.url}/moved?secret")] * 2).raise_for_status()
    assert shown(server).count("[2x3]") == 2
    assert files.paths == ["/moved?secret", "/image"]
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("away", "is redirected to a host that is not in --allowed-media-domains"),
        ("loop", "limit of 5 redirects"),
        ("missing", "answered 404"),
        ("huge", "limit of 50,000 bytes"),
        ("long", "limit of 50,000 bytes"),
        ("short", "could not be fetched"),
        ("zipped", "not a PNG"),
        ("slow", "limit of 0.2 s"),
    ],
)
def test_a_fetch_keeps_to_its_limits(server, files, monkeypatch, name, problem):
    monkeypatch.setattr(limits, "IMAGE_BYTES", 50_000)
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.2 if name == "slow" else 30)
    message = error_of(chat(server, part_of(f"{files.url}/{name}?secret")), 400)["message"]
    assert problem in message
    assert "secret" not in message
    assert "/image" not in files.paths


def test_no_other_host_is_fetched_and_by_default_none(server, folder, files):
    with closing(scripted_vision_server(folder)) as default:
        for response in (
            chat(default, part_of(f"{files.url}/image")),
            chat(server, part_of(f"http://localhost:{files.server_port}/image")),
            chat(server, part_of(f"http://127.0.0.1@localhost:{files.server_port}/image")),
        ):
            assert "--allowed-media-domains" in error_of(response, 400)["message"]
    assert files.paths == []


def options_of(flags):
    return http_options(Settings(**from_flags(flags.split()))).images


def test_the_flags_have_vllms_spellings():
    assert options_of("") == ImageOptions(allowed_hosts=frozenset(), max_per_prompt=999)
    hosts = options_of("--allowed-media-domains A.example b.example,[::1]").allowed_hosts
    assert hosts == {"a.example", "b.example", "::1"}
    for limit in (
        ' {"image":4,"video":1}',
        ' {"image":{"count":4}}',
        " image=4,video=0",
        ".image 4",
    ):
        assert options_of(f"--limit-mm-per-prompt{limit}").max_per_prompt == 4
    for flag in ("--allowed-media-domains *", "--allowed-media-domains https://a.example"):
        with pytest.raises(UsageError, match="exact hosts"):
            options_of(flag)
    for limit in ("images=4", "image=-1", "image=a"):
        with pytest.raises(UsageError, match="--limit-mm-per-prompt"):
            options_of(f"--limit-mm-per-prompt {limit}")
