"""A trainer's side of a weights update group, formed with torch's helper as trainers do."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.ports import reserve_port


class Sender:
    """`post(path, body)` calls the server. It runs on a thread, as the server waits for us."""

    def __init__(self, post, ranks=1, backend="gloo"):
        self._post, self._pool, port = post, ThreadPoolExecutor(1), reserve_port()
        self.name, timeout = f"group-{port}", timedelta(seconds=60)
        body = {"master_address": "127.0.0.1", "master_port": port, "backend": backend}
        body |= {"rank_offset": 1, "world_size": ranks + 1, "group_name": self.name}
        joined = self._pool.submit(post, "/init_weights_update_group", body)
        store, *_ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, ranks + 1, timeout=timeout))
        store = dist.PrefixStore(self.name, store)
        self.group, _ = c10d._new_process_group_helper(
            ranks + 1, 0, [], backend, store, group_name=self.name, timeout=timeout
        )
        c10d._world.pg_group_ranks[self.group] = {rank: rank for rank in range(ranks + 1)}
        self.joined = joined.result()

    def announce(self, tensors, **body):
        """Call the route without broadcasting, and return the reply's future."""
        body |= {"names": list(tensors), "group_name": self.name}
        body["dtypes"] = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()]
        body["shapes"] = [list(tensor.shape) for tensor in tensors.values()]
        return self._pool.submit(self._post, "/update_weights_from_distributed", body)

    def broadcast(self, tensors):
        for tensor in tensors:
            dist.broadcast(tensor, 0, self.group)

    def send(self, tensors, **body):
        reply = self.announce(tensors, **body)
        self.broadcast(tensors.values())
        return reply.result()

    def close(self):
        """Close the sockets, as a sender's death does."""
        dist.destroy_process_group(self.group)
        del self.group
