"""Which kind of GPU torch can use here, and why it can use none.

The rest of the package tells a GPU from the CPU by `is_gpu`, and reaches it through `torch.get_device_module`.
Nothing asks for CUDA by name, so the tests' simulated device takes the same branches.
"""

import os
import shutil
import subprocess

import torch
import torch.distributed as dist

from parallelx.errors import first_line

# The oldest driver that runs each major version of CUDA.
_DRIVER_FOR_CUDA = {"11": 450, "12": 525, "13": 580}


def is_gpu(device: torch.device | str) -> bool:
    return torch.device(device).type not in ("cpu", "meta")


def gpu_type() -> str | None:
    """The device type of this machine's GPUs, or None if torch can use none. This starts CUDA, which no fork survives.

    A GPU is an accelerator that NCCL drives. Others, such as Apple's, have no float64 and no collectives.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "nccl" not in collectives_backend(accelerator.type):
        return None
    try:
        # `is_available` may only have counted the GPUs, which works with a driver that is too old.
        torch.get_device_module(accelerator).init()
    except RuntimeError:
        return None
    return accelerator.type


def collectives_backend(device_type: str) -> str:
    return dist.Backend.default_device_backend_map.get(device_type, "")


def uses_tf32() -> bool:
    """Whether a GPU's float32 matmuls round as TF32. torch has had the first setting since 2.9."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that it was given."""
    if is_gpu(device):
        torch.get_device_module(device).synchronize(device)


def uuid_of(device: torch.device) -> str | None:
    """What names a GPU in every process, whichever ones each sees. None for a device that has no such name."""
    module = torch.get_device_module(device)
    return str(module.get_device_properties(device).uuid) if hasattr(module, "get_device_properties") else None


def visible_uuids(device_type: str) -> list[str | None]:
    """Those of the GPUs that this process sees, by their index."""
    count = torch.get_device_module(device_type).device_count()
    return [uuid_of(torch.device(device_type, index)) for index in range(count)]


def switch_to(uuid: str) -> None:
    """Make this GPU the current one, if this process sees it."""
    if (kind := gpu_type()) and uuid in (uuids := visible_uuids(kind)):
        torch.get_device_module(kind).set_device(uuids.index(uuid))


def why_unusable() -> str | None:
    """Where `gpu_type` finds no GPU but the driver lists one: the cause and the fix."""
    if (listed := _listed_by_driver()) is None:
        return None
    name, driver = listed
    found = f"This machine has a GPU ({name}) that torch {torch.__version__} cannot use"
    built_for = torch.version.cuda
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"{found}: CUDA_VISIBLE_DEVICES={visible!r} hides it. Unset that."
    if built_for is None:
        return f"{found}: this torch is built without CUDA. Install a CUDA build of it."
    if int(driver.partition(".")[0]) < (needed := _DRIVER_FOR_CUDA.get(built_for.partition(".")[0], 0)):
        return (
            f"{found}: it is built for CUDA {built_for}, which needs driver {needed} or later, and the driver is "
            f"{driver}. Update the driver, or install a build of torch for the CUDA version that nvidia-smi shows."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{found} ({first_line(error)}). Check CUDA_VISIBLE_DEVICES, and that the job was given a GPU."
    return None


def _listed_by_driver() -> tuple[str, str] | None:
    """The first GPU's name, and the driver's version."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    name, _, driver = answer.stdout.partition("\n")[0].rpartition(", ")
    return (name, driver) if answer.returncode == 0 and name else None
