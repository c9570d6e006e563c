"""The real HTTP side on a loopback port, over a lifecycle and an engine that tests direct."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from server.core.protocol import (
    Abort,
    EngineStats,
    Output,
    PackedLogprobs,
    Submit,
    TokenLogprobs,
    step_results,
)
from server.errors import LaunchError, UnavailableError
from server.frontend.engine_client import Admission, EngineClient
from server.frontend.lifecycle import LoadedVersion, ServedModel
from server.http.options import HttpOptions
from server.http.serving import HttpServer
from tests.support.process import wait_for

CONTEXT_LENGTH = 8192
VOCAB_SIZE = 270
BOS, EOS = 256, 257
# pytest-timeout stops its clock at a test's first failure, so a teardown must bound its own waits.
WAIT_S = 30


class ScriptedEngine:
    """Gives every sequence the tokens of `script`, over and over, one a step."""

    def __init__(self, script):
        self.client = EngineClient(self._receive)
        self.script = script
        self.step_limit = None  # A sequence that has this many tokens gets no more.
        self.fail_at = None  # A sequence fails in place of this token.
        self.submitted = []
        self.flushes = 0
        self.running = {}
        self._scheduled = False

    def _receive(self, message):
        if isinstance(message, Submit):
            self.submitted.append(message)
            self.running[message.id] = (message, 0)
        elif isinstance(message, Abort):
            self.running.pop(message.id, None)
        else:
            self.flushes += 1
        self.wake()

    def wake(self):
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._step)

    def _step(self):
        self._scheduled = False
        active = [each for each in self.running.values() if each[1] != self.step_limit]
        outputs = [self._output(*each) for each in active]
        for (submit, count), output in zip(active, outputs, strict=True):
            self.running[submit.id] = (submit, count + 1)
            if output.finish:
                del self.running[submit.id]
        stats = EngineStats(running=len(self.running), kv_tokens_total=CONTEXT_LENGTH)
        for result in step_results(outputs, stats):
            self.client.receive(result)
        if outputs:
            self.wake()

    def _output(self, submit, count):
        if count == self.fail_at:
            return Output(submit.id, finish="error", message="The logits are not finite.")
        output, sampling = Output(submit.id), submit.sampling
        output.admitted_at = time.monotonic()
        if count == 0 and submit.prompt_logprobs_from is not None:
            output.prompt_logprobs = PackedLogprobs()
            for token in submit.prompt[submit.prompt_logprobs_from :]:
                output.prompt_logprobs.append(scores(token, submit.logprobs))
        if sampling.max_new_tokens:
            output.token = self.script[count % len(self.script)]
            if submit.logprobs is not None:
                output.logprobs = scores(output.token, submit.logprobs)
        if output.token in sampling.stop_token_ids:
            output.finish = "stop"
        elif count + 1 >= sampling.max_new_tokens:
            output.finish = "length"
        return output


def scores(token, alternatives):
    """A token's logprob is minus its id, and its runners-up are the next ids."""
    top = [(-float(token + rank), (token + rank) % VOCAB_SIZE) for rank in range(alternatives)]
    return TokenLogprobs(-float(token), top)


class ScriptedTrainer:
    """Accepts every call. `tests/training` has the real one."""

    async def _accept(self, *arguments):
        return "Accepted."

    pause = continue_generation = join_group = leave_group = update = _accept


class ScriptedLifecycle:
    trainer = ScriptedTrainer()

    def __init__(self, model):
        self.state = "starting"
        self.current_model = self.adapters = None
        self.models, self.engine = {model.name: self}, model.engine
        self.operations = []
        self.gate = asyncio.Event()  # Operations wait here half-way.
        self.gate.set()
        self._model = model
        self._settled = asyncio.Event()

    @property
    def status(self):
        return {"starting": "loading", "draining": "ready"}.get(self.state, self.state)

    @asynccontextmanager
    async def use(self):
        yield await self.model()

    async def flush_cache(self):
        (await self.model()).engine.flush_cache()

    def become(self, state):
        self.state = state
        if state == "ready":
            self.current_model = self._model
        self._settled.set()

    def report(self):
        phase = {"name": "commit", "state": "done", "executor": "ranks", "start_s": 1.0}
        phase |= {"end_s": 1.5, "bytes_done": 64, "bytes_total": 64}
        report = {"state": self.state, "mode": "overlap", "elapsed_s": 2.0, "phases": [phase]}
        return report | {"bottleneck": None, "download_retries": 0}

    def rank_memory(self):
        return []

    async def model(self):
        await self._settled.wait()
        if self.state in ("failed", "sleeping"):
            raise UnavailableError(f"The model is {self.state}: scripted cause.")
        return self._model

    async def update_weights(self, model_path, version, on_pause):
        if model_path == "bad":
            raise LaunchError("There is no such checkpoint.")
        await self._operate("update")
        return LoadedVersion(version or "1", None, "abc", self.status)

    async def sleep(self, parts):
        await self._operate("sleep")

    async def wake(self, parts):
        await self._operate("wake")

    async def _operate(self, name):
        self.operations.append(f"begin {name}")
        await self.gate.wait()
        self.operations.append(f"end {name}")


class ScriptedServer:
    """Runs its own event loop on a thread; `call` runs something there."""

    def __init__(
        self, tokenizer, *, name="tiny", ready=True, load_app=True, vision=None, **options
    ):
        self.tokenizer = tokenizer
        self.engine = ScriptedEngine([EOS])
        model = ServedModel(
            name,
            self.engine.client,
            tokenizer,
            VOCAB_SIZE,
            CONTEXT_LENGTH,
            {"model_path": "x"},
            vision=vision,
        )
        self.lifecycle = ScriptedLifecycle(model)
        defaults = {
            "version": "1.2.3",
            "api_key": None,
            "admin_api_key": None,
            "max_running_requests": 8,
            "max_queued_requests": 256,
            "incremental_streaming_output": False,
            "server_info": {"api_key": "********"},
        }
        sock = socket.create_server(("127.0.0.1", 0))
        self.port = sock.getsockname()[1]
        self.url = f"{'https' if options.get('tls') else 'http'}://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        self.server = HttpServer(sock, self.lifecycle, HttpOptions(**defaults | options))
        self._clients = ThreadPoolExecutor(8)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.run(self.server.start())
        if load_app:
            self.server.load_app()
        if ready:
            self.call(self.lifecycle.become, "ready")

    def close(self):
        try:
            self.run(self.server.stop())
            self.call(self.engine.client.set_admission, Admission.REFUSE, "")  # ends any grammars
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(WAIT_S)
        self._clients.shutdown(cancel_futures=True)
        self.http.close()
        self._loop.close()

    def spawn(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine):
        return self.spawn(coroutine).result(WAIT_S)

    def call(self, function, *args):
        async def call():
            return function(*args)

        return self.run(call())

    def drain(self):
        """As the launcher does on SIGTERM. Run it with `call`."""
        self.lifecycle.become("draining")
        self.server.begin_drain()

    def say(self, text, then=(EOS,)):
        """Script the answer. With the byte tokenizer, each byte of it is a token."""
        self.engine.script = [*self.tokenizer.encode(text, add_special_tokens=False), *then]
        return self.engine.script

    def reset(self):
        self.say("ok")
        self.engine.step_limit = self.engine.fail_at = None
        self.engine.submitted.clear()
        self.lifecycle.operations.clear()

    def wait_until_empty(self):
        try:
            wait_for(
                lambda: not self.engine.running and not metrics(self.http)["requests_queued"],
                WAIT_S,
            )
        except AssertionError:  # Or every later test would wait as long for the same sequence.
            self.call(self.server.context.frontends.first.abort, None, "The test has ended.")
            raise

    def in_background(self, function, *args, **kwargs):
        return self._clients.submit(function, *args, **kwargs)

    def limit_steps(self, limit):
        self.engine.step_limit = limit
        self.call(self.engine.wake)

    def generate(self, sampling=None, **body):
        body = (
            {"sampling_params": sampling} | ({} if "input_ids" in body else {"text": "Hi"}) | body
        )
        return self.http.post("/generate", json=body)


def send_raw(port, path, body, headers=""):
    """A request whose answer is the caller's to read, or not."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def events(response):
    """The JSON events of a finished stream."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *frames, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def metrics(http):
    """Return the metrics' values, keyed by NAME:LABEL:... without the names' prefix.

    If the server has one model, each key also exists without that model's name.
    """
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    has_one_model = len({sample.labels.get("model_name") for sample in samples} - {None}) == 1
    values = {}
    for sample in samples:
        name = sample.name.removeprefix("launch_server_")
        values[":".join([name, *sample.labels.values()])] = sample.value
        if has_one_model:
            others = [value for label, value in sample.labels.items() if label != "model_name"]
            values[":".join([name, *others])] = sample.value
    return values


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error
