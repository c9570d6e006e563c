"""Torch stand-ins for the Triton kernels, in a module for each module of kernels.

Triton's interpreter takes a second per step, so the simulator runs these unless TRITON_INTERPRET is
set. The kernels' own tests hold both to the same answers. Each takes its kernel's arguments as `a`.
"""

import pkgutil
from importlib import import_module
from types import SimpleNamespace

STAND_INS = {}  # kernel name -> the function, and the arguments that it writes


def stands_in(*written):
    def register(function):
        def run(arguments):
            function(SimpleNamespace(**arguments))

        STAND_INS[function.__name__] = run, written

    return register


for module in pkgutil.iter_modules(__path__, f"{__name__}."):
    import_module(module.name)
