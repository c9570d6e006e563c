"""Checks the alerts, dashboard and traces with real programs. Run `make test-monitoring`."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.certificates import Authority
from tests.support.ports import reserve_port
from tests.support.process import ServerProcess, wait_for

HERE = Path(__file__).parent
FILES = HERE.parents[1] / "charts/launch-server/files"
RULES = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
VARIABLES = {"$namespace": ".*", "$job": "llm", "$model": "tiny", "$__rate_interval": "1m"}
TRACE_ID = "4b" * 16


def promtool(*args, **options):
    result = subprocess.run(
        ["promtool", *args], capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr


@contextmanager
def running(command, port, ready_path, env=None):
    """Run a program, and yield a client for it once it is ready."""
    process = subprocess.Popen(command, env=os.environ | (env or {}), start_new_session=True)
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get(ready_path).is_success

    try:
        wait_for(is_ready, 300)
        yield http
    finally:
        http.close()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def scraped(tiny_folder, tmp_path_factory):
    """Yield a server, and a Prometheus that scrapes it over TLS and evaluates the rules."""
    folder, port = tmp_path_factory.mktemp("prometheus"), reserve_port()
    ca = Authority(folder)
    certfile, keyfile = ca.issue("server")
    flags = ("--models", f"tiny={tiny_folder}", "--idle-timeout", 3600)
    flags += ("--prefix-cache-dir", folder / "prefixes")
    with ServerProcess(*flags, "--ssl-certfile", certfile, "--ssl-keyfile", keyfile) as server:
        url = server.url.replace("http", "https")
        server.http = httpx.Client(base_url=url, verify=ca.client_context(), trust_env=False)
        server.wait_ready()
        job = {"job_name": "llm", "scheme": "https", "tls_config": {"ca_file": ca.path}}
        job["static_configs"] = [
            {"targets": [f"127.0.0.1:{server.port}"], "labels": {"namespace": "test"}}
        ]
        config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
        config |= {"rule_files": [str(FILES / "alerts.yaml")], "scrape_configs": [job]}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        command = ["prometheus", f"--config.file={folder}/config.yaml"]
        command += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"]
        with running(command, port, "/-/ready") as prometheus:
            wait_for(lambda: query(prometheus, "up == 1"))
            for _ in range(3):
                server.generate(list(range(100)), ignore_eos=True)
            wait_for(
                lambda: query(prometheus, "rate(launch_server_generation_tokens_total[1m]) > 0")
            )
            yield server, prometheus


def query(prometheus, expression):
    for name, value in VARIABLES.items():
        expression = expression.replace(name, value)
    reply = prometheus.get("/api/v1/query", params={"query": expression})
    assert reply.is_success, reply.text
    return [series for series in reply.json()["data"]["result"] if series["value"][1] != "NaN"]


def test_promtool_accepts_the_rules_and_each_alert_passes_its_unit_test():
    promtool("check", "rules", FILES / "alerts.yaml")
    promtool("test", "rules", HERE / "alerts_test.yaml")
    tested = re.findall(r"alertname: (\w+)", (HERE / "alerts_test.yaml").read_text())
    assert set(tested) == {rule["alert"] for rule in RULES}


def test_every_query_of_the_dashboard_returns_data_with_the_labels_of_its_legend(scraped):
    _, prometheus = scraped
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 30
    for target in targets:
        assert (found := query(prometheus, target["expr"])), target
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0]["metric"].keys()
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert label in query(prometheus, series)[0]["metric"]


def test_the_rules_read_metrics_that_exist_and_are_quiet_for_a_healthy_server(scraped):
    _, prometheus = scraped
    for name in re.findall(r"launch_server_\w+", " ".join(rule["expr"] for rule in RULES)):
        assert query(prometheus, name) or "_device_" in name, name
    (group,) = prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert {(rule["health"], rule["state"]) for rule in group["rules"]} == {("ok", "inactive")}


def stored_spans(phoenix):
    reply = phoenix.get("/v1/projects/default/spans", params={"limit": 1000})
    return {span["name"]: span for span in reply.json()["data"]}


@pytest.mark.timeout(420)
def test_phoenix_receives_the_spans(tiny_folder, tmp_path):
    port = reserve_port()
    env = {
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(port),
        "PHOENIX_WORKING_DIR": str(tmp_path),
    }
    env |= {"PHOENIX_TELEMETRY_ENABLED": "false", "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false"}
    with (
        running([os.environ["PHOENIX"], "serve"], port, "/healthz", env) as phoenix,
        ServerProcess(tiny_folder, "--otlp-traces-endpoint", phoenix.base_url) as server,
    ):
        server.wait_ready().http.headers["traceparent"] = f"00-{TRACE_ID}-{'0f' * 8}-01"
        server.generate("dear-diary", ignore_eos=True)
        wait_for(lambda: stored_spans(phoenix).keys() >= {"start", "POST /generate", "decode"})
        spans = stored_spans(phoenix)
    for parent, children in (
        ("start", "import commit verify"),
        ("POST /generate", "queue prefill decode"),
    ):
        assert {spans[name]["parent_id"] for name in children.split()} == {
            spans[parent]["context"]["span_id"]
        }
    assert spans["decode"]["context"]["trace_id"] == TRACE_ID
    assert "dear-diary" not in json.dumps(spans)
