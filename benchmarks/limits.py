"""The dearest request that each limit allows, and ten times that: /livez's latency and memory.

The front is the real one, with SmolLM2's tokenizer, in a process capped at 1 GB. Its engine is
another process that takes no time, so every request expands as fast as the front can take it.
"""

import argparse
import asyncio
import contextlib
import fcntl
import gc
import http.client
import itertools
import json
import os
import re
import resource
import signal
import socket
import sys
import tempfile
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from benchmarks.checkpoints import model_folder
from benchmarks.harness import Process, machine, print_table, request
from launcher.ipc.channel import Channel
from launcher.ipc.messages import FromRank
from server.core.protocol import (
    EngineStats,
    Output,
    PackedLogprobs,
    Submit,
    TokenLogprobs,
    step_results,
)
from server.framing import Deframer, frame
from server.frontend import limits
from server.frontend.engine_client import EngineClient
from server.frontend.lifecycle import ServedModel
from server.frontend.text.tokenizer import load_tokenizer
from server.http.connections.limits import HEAD_BYTES
from server.http.options import HttpOptions
from server.http.serving import HttpServer

MEMORY_CAP, DESCRIPTORS, TARGET_S = 10**9, 1024, 0.1
CONTEXT, VOCAB, RUNNING, QUEUED = 131072, 49152, 256, 4096
SCORED = limits.LOGPROBS // 129 - 8  # tokens, at 128 alternatives each
# Added to the model's template, so that a request can choose how long it runs and what it builds.
COSTLY = (
    "{% if loops %}{% for _ in range(loops) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}{% if size %}{{ ('a' * size) | length }}{% endif %}"
)
SCORING = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]
RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"


def post(path, **body):
    content = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    return (
        b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (path.encode(), len(content)) + content
    )


def generate(sampling, **body):
    return post("/generate", sampling_params={"max_new_tokens": 1} | sampling, **body)


def biases(count):
    return dict.fromkeys(range(1000, 1000 + count), 1)


def cases(tokenizer):
    """Each maps a scale, 1 or 10, to the bytes to send, or to a list with some for each socket."""
    lengths = {token: len(tokenizer.token_bytes(token)) for token in range(VOCAB)}
    longest = max(lengths, key=lengths.get)
    sixteen = next(token for token, length in lengths.items() if length == 16)
    (a,) = tokenizer.encode("a")
    stops = [f"{'a' * 1022}{index:02}" for index in range(32)]
    part = {"type": "text", "text": "a"}
    turns = [*HI, {"role": "assistant", "content": "Hi"}] * (limits.MESSAGES // 2)
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    schema = {"properties": {f"p{index}": {"type": "string"} for index in range(48)}}
    longest_output = {"logit_bias": {longest: 100}, "stream": True}
    head = b"GET /livez HTTP/1.1\r\nA: "
    chunked = b'POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nc\r\n{"text":"a"}\r\n'
    return {
        "body": lambda x: generate({}, text=["Some plain words. " * 909 * x] * 1024),
        "ids": lambda x: generate({}, input_ids=[[40000] * 2047 * x] * 1023),
        "arrays": lambda x: generate({}, text="a", unused=[[]] * 262000 * x),
        "parts": lambda x: post(
            CHAT, max_tokens=1, messages=[{"role": "user", "content": [part] * 52400 * x}]
        ),
        "messages": lambda x: post(CHAT, max_tokens=1, messages=HI * limits.MESSAGES * x),
        "params": lambda x: post(
            "/generate", text=["a"] * 1024, sampling_params=[{"logit_bias": biases(250 * x)}] * 1024
        ),
        "logit-bias": lambda x: generate({"logit_bias": biases(4096), "n": x}, text=["a"] * 512),
        "stop": lambda x: generate(
            {"stop": stops, "logit_bias": {a: 100}, "max_new_tokens": 2048}, text=["a"] * 63 * x
        ),
        "tokenize": lambda x: post(
            "/tokenize", prompt=("1" * 80 + " international" * 24) * 10000 * x
        ),
        "emoji": lambda x: post("/tokenize", prompt="🙂" * 2**19 * x),
        "detokenize": lambda x: post("/detokenize", tokens=[sixteen] * 2**20 * x),
        "template-time": lambda x: post(
            CHAT, max_tokens=1, messages=HI, chat_template_kwargs={"loops": 9999 * x}
        ),
        "template-memory": lambda x: post(
            CHAT, max_tokens=1, messages=HI, chat_template_kwargs={"size": 360_000_000 * x}
        ),
        "prompt-tokens": lambda x: generate({"n": 128}, input_ids=[[40000] * (CONTEXT - 1)] * x),
        "sequences": lambda x: generate(
            {"n": 4 * x, "max_new_tokens": 16}, text=["a"] * 1024, stream=True
        ),
        "output-tokens": lambda x: generate(
            {"n": 4, "max_new_tokens": 4096 * x}, text=["a"] * 1024
        ),
        "output-bytes": lambda x: generate(
            {"logit_bias": {longest: 100}, "max_new_tokens": 2**18 // lengths[longest] * x},
            text=["a"] * 1024,
        ),
        "prompt-logprobs": lambda x: generate(
            {"n": x}, input_ids=[40000] * SCORED, return_text_in_logprobs=True, **SCORING
        ),
        "stream-logprobs": lambda x: generate(
            {"n": x, "max_new_tokens": 4}, input_ids=[40000] * SCORED, stream=True, **SCORING
        ),
        "chat-logprobs": lambda x: post(
            CHAT, messages=HI, n=128, max_tokens=SCORED // 128 * x, logprobs=True, top_logprobs=128
        ),
        "responses-items": lambda x: post(RESPONSES, max_output_tokens=1, input=turns * x),
        "responses-echo": lambda x: post(
            RESPONSES,
            max_output_tokens=1,
            input="a",
            stream=True,
            metadata={"a": "a" * 16_777_000 * x},
        ),
        "responses-output": lambda x: post(
            RESPONSES, input="a", max_output_tokens=CONTEXT * x, **longest_output
        ),
        "messages-blocks": lambda x: post(
            MESSAGES, max_tokens=1, messages=[{"role": "user", "content": [part] * 52400 * x}]
        ),
        "messages-output": lambda x: post(
            MESSAGES, messages=HI, max_tokens=CONTEXT * x, **longest_output
        ),
        "count-calls": lambda x: post(
            COUNT, messages=[*HI, {"role": "assistant", "content": [call] * 29000 * x}, *HI]
        ),
        "count-tools": lambda x: post(
            COUNT,
            messages=HI,
            tools=[{"name": f"f{at}", "input_schema": schema} for at in range(limits.TOOLS * x)],
        ),
        "headers": lambda x: head + b"a" * (HEAD_BYTES - 64) * x + b"\r\n\r\n",
        "chunks": lambda x: chunked + b"1\r\n \r\n" * 2**19 * x + b"0\r\n\r\n",
        "connections": lambda x: [head + b"a" * (HEAD_BYTES - 64)] * 900 * x,
    }


def run_engine(descriptor):
    """Sends a full batch of tokens as soon as the front has read: the most favoured, or a word."""
    channel, waiting, made = Channel(descriptor), {}, {}
    top = [(-1.2345678, token) for token in range(1000, 1128)]
    while True:
        for message in channel.receive(0 if waiting else None):
            if isinstance(message, Submit):
                favoured = [token for token, bias in message.sampling.logit_bias if bias == 100]
                waiting[message.id], made[message.id] = (message, (*favoured, 7042)[0]), 0
            else:
                waiting.pop(message.id, None)
        outputs = []
        batch = list(itertools.islice(waiting.items(), RUNNING))
        for id, (submit, token) in itertools.islice(itertools.cycle(batch), RUNNING):
            if id not in waiting:
                continue
            outputs.append(output := Output(id, token))
            if submit.logprobs is not None:
                output.logprobs = TokenLogprobs(-1.2345678, top[: submit.logprobs])
            if not made[id] and submit.prompt_logprobs_from is not None:
                output.prompt_logprobs = PackedLogprobs()
                output.prompt_logprobs.append(output.logprobs)
                output.prompt_logprobs.rows *= len(submit.prompt) - submit.prompt_logprobs_from
            made[id] += 1
            if made[id] >= submit.sampling.max_new_tokens:
                output.finish = "length"
                del waiting[id]
        while any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))):
            time.sleep(0.0001)
        for result in step_results(outputs, EngineStats()):
            channel.send(result)


class Front(asyncio.Protocol):
    """The least that `HttpServer` needs of a launcher, and our end of the engine's socket."""

    state = status = "ready"

    def __init__(self, tokenizer):
        self._deframer = Deframer(FromRank)
        engine = EngineClient(lambda message: self._transport.write(frame(message)))
        self.adapters = None
        self.current_model = ServedModel("model", engine, tokenizer, VOCAB, CONTEXT, {})
        self.models, self.engine = {"model": self}, engine

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        for result in self._deframer.feed(data):
            self.current_model.engine.receive(result)

    def use(self):
        return nullcontext(self.current_model)

    async def serve(self, channel, port):
        await asyncio.get_running_loop().create_connection(lambda: self, sock=channel)
        options = HttpOptions(
            version="0",
            api_key=None,
            admin_api_key=None,
            max_running_requests=RUNNING,
            max_queued_requests=QUEUED,
            incremental_streaming_output=False,
            server_info={},
        )
        listener = socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
        server = HttpServer(listener, self, options)
        await asyncio.to_thread(server.load_app)
        await server.start()
        await asyncio.Event().wait()


def run_front(folder, template, port):
    ours, theirs = socket.socketpair()
    if not os.fork():
        ours.close()
        run_engine(theirs.detach())
    gc.set_threshold(200_000)  # as the command does
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    asyncio.run(Front(load_tokenizer(Path(folder), Path(folder), template)).serve(ours, port))


def send(port, sent):
    """The status, or None for connections that are only held open."""
    with contextlib.ExitStack() as stack:
        for each in sent if isinstance(sent, list) else [sent]:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            with contextlib.suppress(ConnectionError):  # A refusal need not wait for the rest.
                connection.sendall(each)
            time.sleep(0.0005)
        if isinstance(sent, list):
            return None
        response = stack.enter_context(http.client.HTTPResponse(connection))
        response.begin()
        while response.read(2**20):
            pass
        return response.status


def measure(command, sent):
    with ThreadPoolExecutor(1) as sender, Process(command) as front:
        front.wait_port()
        front.until_ok("/livez")
        began, worst = time.perf_counter(), 0
        status = sender.submit(send, front.port, sent)
        rounds_after = 10  # Go on a little, since freeing a request takes time too.
        while rounds_after := rounds_after - status.done():
            asked = time.perf_counter()
            assert request(front.port, "/livez")[0] == 200
            worst = max(worst, time.perf_counter() - asked)
            time.sleep(0.005)
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{front.child.pid}/status").read_text())
        return status.result(), time.perf_counter() - began, worst, int(peak[1]) * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all")
    parser.add_argument("--front", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.front:
        run_front(*args.front, args.port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the front is ended too
    folder = model_folder("smollm2")
    known = cases(load_tokenizer(folder, folder, None))
    if unknown := set(args.cases) - known.keys():
        parser.error(f"no such case: {', '.join(unknown)}. There are: {' '.join(known)}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rows, failed = [], []
    with tempfile.NamedTemporaryFile("w") as template:
        own = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        print(COSTLY + own, file=template, flush=True)
        command = [sys.executable, "-m", "benchmarks.limits", "--front", folder, template.name]
        for name in args.cases or known:
            rows.append(row := [f"`{name}`"])
            for scale in (1, 10):
                status, seconds, worst, peak = measure(command, known[name](scale))
                row += [
                    status or "",
                    f"{seconds:.1f} s",
                    f"{worst * 1e3:.0f} ms",
                    f"{peak / 1e6:.0f} MB",
                ]
                print(f"{name} x{scale}:", *row[-4:], file=sys.stderr)
                # The dearest template is one that runs until it is stopped.
                may_be_refused = scale > 1 or name == "template-time"
                if worst > TARGET_S or (status or 200) >= (500 if may_be_refused else 300):
                    failed.append(f"{name} x{scale}")
    print(machine())
    columns = ["Time", "Worst `/livez`", "Peak memory"]
    print_table(["Case", "At the limit", *columns, "Ten times", *columns], rows)
    if failed:
        sys.exit(f"Missed the target, or got the wrong status: {', '.join(failed)}")


if __name__ == "__main__":
    main()
