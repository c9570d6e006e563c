"""Two nodes, each with its own certificate, traces and ranks."""

import signal

import httpx
import pytest

from tests.support.certificates import Authority
from tests.support.collector import Collector
from tests.support.nodes import Group
from tests.support.scripted import metrics


@pytest.mark.exhaustive
def test_each_node_has_its_own_tls_traces_and_memory(tiny_folder, tmp_path):
    ca, nodes = Authority(tmp_path), []
    with Collector() as collector, Group() as group:
        for rank in range(2):
            certfile, keyfile = ca.issue(f"node{rank}")
            flags = (
                "--ssl-certfile",
                certfile,
                "--ssl-keyfile",
                keyfile,
                "--root-path",
                f"/{rank}",
            )
            node = group.start(rank, tiny_folder, *flags, "--otlp-traces-endpoint", collector.url)
            url = node.url.replace("http", "https")
            node.http = httpx.Client(
                base_url=url, verify=ca.client_context(), trust_env=False, timeout=60
            )
            nodes.append(node)
        for rank, node in enumerate(nodes):
            assert node.wait_ready().http.get(f"/{rank}/readyz").status_code == 200
            assert metrics(node.http)[f"rank_memory_resident_bytes:{rank}"] > 0
        assert len(nodes[0].generate("Hi", ignore_eos=True)["output_ids"]) == 8
        nodes[0].process.send_signal(signal.SIGTERM)
        assert [node.process.wait(60) for node in nodes] == [0, 0]
    starts = collector.spans("start")
    assert ["commit" in collector.children(start) for start in starts] == [True, True]
