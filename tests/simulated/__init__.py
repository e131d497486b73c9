"""A strict simulated GPU, made of host memory, for testing the branches that CUDA takes. See docs/development.md.

torch loads it as it loads any vendor's device, in every process that has `environment()`. The product knows nothing
of it.
"""

import os
from pathlib import Path

NAME = "simulated"


def environment():
    """The variables that give a new process the device."""
    here = Path(__file__).parent
    return {"PYTHONPATH": os.pathsep.join(map(str, [here / "site", here.parents[1]]))}


def install():
    from tests.simulated import device, nccl, operators

    device.register()
    operators.register()
    nccl.register()
