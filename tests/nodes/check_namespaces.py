"""Two nodes with a network each, joined by a veth pair. `make test-nodes` runs it.

The tests run in a third namespace, with a link of its own to each node. So a node has two
interfaces to choose from, and still answers requests once the link between the nodes is cut.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.models import save_model, tiny_model
from tests.support.nodes import Group, assert_all_fail, assert_is, begin_request, wait_for_phase
from tests.support.process import COMMAND, wait_for
from tests.support.serving import ADMIN_FLAGS, admin, update

IPV4, IPV6 = "10.0.0.{}/24", "fd00::{}/64"


def run(*command):
    subprocess.run([*map(str, command)], check=True)


class Machine:
    """Namespaces for the network, the host's name and /etc/hosts, which last while it is open."""

    def __init__(self, rank, folder, stack):
        self.rank, self.hosts = rank, folder / f"hosts-{rank}"
        self.hosts.write_text("127.0.0.1 localhost\n")
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; read _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self.enter = ["nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", "--wd"]
        self.run("mount", "--bind", self.hosts, "/etc/hosts")
        self.run("hostname", f"machine-{rank}")
        self.ip("link set lo up")
        near = f"to-node{rank}"
        run(*f"ip link add name {near} type veth peer name eth0 netns {self.pid}".split())
        stack.callback(run, "ip", "link", "delete", near)
        run(*f"ip address add 10.9.{rank}.1/24 dev {near}".split())
        run("ip", "link", "set", near, "up")
        self.ip(f"address add 10.9.{rank}.2/24 dev eth0", "link set eth0 up")

    def run(self, *command):
        run(*self.enter, *command)

    def ip(self, *commands):
        for command in commands:
            self.run("ip", *command.split())

    def start(self, group, *args):
        address = f"10.9.{self.rank}.2"
        node = group.start(self.rank, *args, "--host", address, command=[*self.enter, *COMMAND])
        node.http.base_url = f"http://{address}:{node.port}"
        return node


@pytest.fixture
def machines(tmp_path):
    if any(each.isup for each in psutil.net_if_stats().values()):
        pytest.fail("These tests need a new network namespace: run make test-nodes.")
    run("ip", "link", "set", "lo", "up")
    with ExitStack() as stack:
        stack.callback(run, "ip", "link", "set", "lo", "down")
        first, second = (Machine(rank, tmp_path, stack) for rank in (0, 1))
        first.ip(f"link add name eth1 type veth peer name eth1 netns {second.pid}")
        yield first, second


def wire(machines, *networks):
    for machine in machines:
        for network in networks:
            option = " nodad" * (":" in network)
            machine.ip(f"address add {network.format(machine.rank + 1)} dev eth1{option}")
        machine.ip("link set eth1 up")


@pytest.mark.parametrize(
    ("host", "networks"),
    [("10.0.0.1", [IPV4]), ("[fd00::1]", [IPV6]), ("[fd00::1]", [IPV6, "10.{}.0.1/24"])],
    ids=["IPv4", "IPv6", "IPv6 beside IPv4 that leads nowhere"],
)
def test_a_group_serves_updates_and_drains(host, networks, machines, tiny, tiny_folder, tmp_path):
    wire(machines, *networks)
    other = tiny_model(seed=1)
    with Group(host=host) as group, ThreadPoolExecutor() as pool:
        nodes = [machine.start(group, tiny_folder, *ADMIN_FLAGS) for machine in machines]
        assert_is(tiny, leader := nodes[0].wait_ready())
        assert [node["host"] for node in leader.startup()["nodes"]] == ["machine-0", "machine-1"]
        update(leader, save_model(other, tmp_path / "other")).raise_for_status()
        for route in "/release_memory_occupation", "/resume_memory_occupation":
            admin(leader, route).raise_for_status()
        assert_is(other, leader)
        reply = begin_request(leader, pool, max_new_tokens=300)
        for node in nodes:
            node.process.terminate()
        assert len(reply.result().json()["output_ids"]) == 300
        assert [node.process.wait(30) for node in nodes] == [0, 0]


@pytest.mark.parametrize("network", [IPV4, IPV6])
def test_the_name_and_the_link_may_come_last(network, machines, tiny, tiny_folder):
    with Group(host="leader.test") as group:
        nodes = [machine.start(group, tiny_folder) for machine in machines]
        for node in nodes:
            wait_for_phase(node, "commit")
        wait_for(lambda: "Waiting for node 0" in nodes[1].log)
        with machines[1].hosts.open("a") as hosts:  # node 0 never learns its own name
            print(network.format(1).partition("/")[0], "leader.test", file=hosts)
        wire(machines, network)
        assert_is(tiny, nodes[0].wait_ready())


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize(
    "cut", ["link set eth1 down", "route add blackhole 10.0.0.1/32"], ids=["link down", "one way"]
)
def test_a_cut_ends_both_sides(cut, is_busy, machines, tiny_folder):
    wire(machines, IPV4)
    with Group(host="10.0.0.1") as group, ThreadPoolExecutor() as pool:
        nodes = [machine.start(group, tiny_folder) for machine in machines]
        leader, _ = (node.wait_ready() for node in nodes)
        reply = begin_request(leader, pool) if is_busy else None
        machines[1].ip(cut)
        reply = reply or pool.submit(leader.http.post, "/generate", json={"text": "Hi"})
        assert_all_fail(nodes, r"Node [01] \(.*\) is lost")
        assert reply.result().status_code == 503
        assert "Node 1 (machine-1, 10.0.0.2) is lost" in reply.result().text


def test_the_interface_that_nccl_would_get(machines):
    wire(machines, IPV4, IPV6)
    script = (
        "from launcher.ipc.network import address_towards, interface_of;"
        "print(*(interface_of(address_towards(a)) for a in ('10.0.0.2', 'fd00::2', '10.9.0.1')))"
    )
    found = subprocess.check_output([*machines[0].enter, sys.executable, "-c", script], text=True)
    assert found == "eth1 eth1 eth0\n"


def test_a_short_cut_costs_only_time(machines, tiny, tiny_folder):
    wire(machines, IPV4)
    with Group(host="10.0.0.1") as group, ThreadPoolExecutor() as pool:
        leader, _ = (n.wait_ready() for n in [m.start(group, tiny_folder) for m in machines])
        reply = begin_request(leader, pool, max_new_tokens=1000)
        machines[1].ip("link set eth1 down")
        with pytest.raises(TimeoutError):
            reply.result(timeout=3)
        machines[1].ip("link set eth1 up")
        assert len(reply.result().json()["output_ids"]) == 1000
        assert_is(tiny, leader)
