"""Gives a server a GPU that does no work, when `benchmarks.host_cost` puts this on PYTHONPATH.

It patches each module when the server imports it, so the server's imports keep their order.
"""

import marshal
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import SimpleNamespace

DEVICE, PREFETCH = "server.platforms.cuda.device", "launcher.checkpoint.prefetch"


class PatchingLoader(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in (DEVICE, PREFETCH):
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        if self.name == PREFETCH:  # Its child gets every batch, but with no range to read.
            super().exec_module(module)
            module.marshal = SimpleNamespace(dumps=lambda ranges: marshal.dumps([]))
            return
        import stub_torch

        super().exec_module(module)
        module.torch = stub_torch.TorchWithoutCuda()


sys.meta_path.insert(0, PatchingLoader)
