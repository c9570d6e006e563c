"""As much of the Hugging Face hub's HTTP interface as a download uses, for one model."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from launcher.checkpoint.formats.safetensors import FIRST_READ

NAME = "someone/tiny"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.commits = {}, {}
        self.requests = []  # method, path, range
        self.token = None  # if set, the files are gated
        self.status = None  # if set, the answer to everything
        self.honours_ranges = True
        self.garbles = False  # if set, weights arrive with their last byte wrong
        self.flowing = threading.Event()  # while clear, weight downloads stop half-way
        self.flowing.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def publish(self, folder, revision="main"):
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.refs[revision], self.commits[commit] = commit, files
        return commit

    def downloads(self):
        """The weight files that were asked for whole, once for each time."""
        whole = [path for method, path, part in self.requests if method == "GET" and not part]
        return sorted(path.rpartition("/")[2] for path in whole if _is_large(path))


def _is_large(name):
    return name.endswith((".safetensors", ".bin"))


def tree_entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content)}
    if _is_large(name):
        digest = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
    return entry | {"oid": hashlib.sha1(content).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path, self.headers["range"]))
        route = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(\w+)/([^/]+)/?(.*))?", path)
        if hub.status:
            return self.reply(hub.status)
        if not route or not hub.commits:
            return self.reply(404, headers={"x-error-code": "RepoNotFound"})
        kind, revision, name = route.groups()
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.reply(404, headers={"x-error-code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "resolve":
            return self.send_file(commit, name, files.get(name))
        tree = [tree_entry(*file) for file in files.items()]
        body = tree if kind == "tree" else {"id": NAME, "sha": commit}
        return self.reply(200, json.dumps(body).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name, content):
        hub = self.server
        if hub.token and self.headers["authorization"] != f"Bearer {hub.token}":
            return self.reply(401, headers={"x-error-code": "GatedRepo"})
        if content is None:
            return self.reply(
                404, headers={"x-error-code": "EntryNotFound", "x-repo-commit": commit}
            )
        entry = tree_entry(name, content)
        headers = {"x-repo-commit": commit, "etag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if hub.garbles and _is_large(name):
            content = content[:-1] + bytes([content[-1] ^ 0x55])
        part = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["range"] or "")
        if part and hub.honours_ranges:
            first, last = int(part[1]), min(int(part[2] or len(content)), len(content) - 1)
            headers["content-range"] = f"bytes {first}-{last}/{len(content)}"
            return self.reply(206, content[first : last + 1], headers, may_stall=last >= FIRST_READ)
        return self.reply(200, content, headers, may_stall=_is_large(name) and not part)

    def reply(self, status, body=b"", headers=None, may_stall=False):
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                if may_stall:
                    self.server.flowing.wait()
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        """Keep the tests' output clean."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback, and an empty cache for it."""
    with FakeHub() as hub:
        hub.cache = tmp_path / "hub"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setenv("HF_TOKEN", "hf_nobody")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield hub
