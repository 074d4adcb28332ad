"""A simulated CUDA device on CPU tensors. Importing this package installs it for good.

    python -m pytest -p tests.simulator -m cuda
    python -m tests.simulator PROGRAM.py ...    # or -m MODULE ...

`SIM_CC=7.5` sets the card's compute capability, and `SIM_GPUS=2` the number of cards.

It refuses mixed devices, catches a read before an asynchronous copy ends, rounds like TF32, and
counts kernels, copies, waits and memory. It cannot show real kernels' rounding or faults, time,
NCCL or the fragmentation of memory.
"""

import os
import threading

import torch._dynamo  # noqa: F401 (it probes torch.cuda on import, so it comes before the stand-ins)

from tests.simulator import api, kernels
from tests.simulator.dispatch import Kernels
from tests.simulator.functions import Functions

os.environ["SIMULATED_CUDA"] = "1"  # tells the tests, and how they start other processes
api.install()
kernels.install()

_run = threading.Thread.run


def _run_simulated(thread):
    with Functions(), Kernels():  # torch's modes hold for one thread
        _run(thread)


threading.Thread.run = _run_simulated
Functions().__enter__()
Kernels().__enter__()
