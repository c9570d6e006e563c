"""A rank's device memory, from the simulated GPU to the page at /metrics."""

from types import SimpleNamespace

from launcher.ipc import messages
from launcher.ipc.rank_group import RankGroup
from launcher.ipc.spawn import RankProcess
from launcher.worker.memory import MemoryReporter
from server.framing import Deframer, frame
from server.http.metrics import _rank_memory
from server.platforms.device import DeviceOptions, open_device


def test_a_change_in_device_memory_reaches_the_metrics_but_not_the_watchdog(simulator):
    sent = []
    reporter = MemoryReporter(SimpleNamespace(send=sent.append))
    reporter.device = device = open_device("cuda", DeviceOptions("triton"))
    reporter.poll()
    storage = device.zeros((1 << 20,), "float32")
    for _ in range(2):
        reporter.expect_change()
        reporter.poll()
    before, after = sent
    assert after.reserved - before.reserved >= storage.nbytes

    group = RankGroup([RankProcess(SimpleNamespace(pid="self"), None)], 0, first_rank=2)
    last_report = group.last_report
    (received,) = Deframer(messages.FromRank).feed(frame(after))
    group._receive(2, received)
    assert group.last_report == last_report
    samples = [sample for family in _rank_memory(group.memory()) for sample in family.samples]
    found = {sample.name: sample.value for sample in samples if sample.labels == {"rank": "2"}}
    assert found["launch_server_rank_memory_device_reserved_bytes"] == after.reserved
    assert found["launch_server_rank_memory_device_capacity_bytes"] == simulator.memory
