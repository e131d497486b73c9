"""A strict simulated GPU, made of host memory, for testing the branches that CUDA takes. See CONTRIBUTING.md.

torch loads it as it loads any vendor's device, in every process that has `SITE` on its import path. The product
knows nothing of it.
"""

import os
from pathlib import Path

NAME = "simulated"
SITE = Path(__file__).with_name("site")


def install():
    from tests.simulated import device, ledger, nccl, operators

    # torch's flight recorder takes only a process group that has a backend in C++.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    ledger.join_machine()
    device.register()
    operators.register()
    nccl.register()
