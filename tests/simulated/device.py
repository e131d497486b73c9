"""What `torch.cuda` is to a GPU. Each process sees one device, as under Slurm's --gpus-per-task=1."""

import contextlib
import functools
import types

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.simulated import NAME, syncs
from tests.simulated.ledger import own_gpu
from tests.simulated.memory import ALLOCATOR, let_storages_be_cloned, let_storages_shrink

GENERATOR = torch.Generator()
# So that code which draws from the wrong generator gets other numbers.
_SEED_OFFSET = 1
_TORCH_GENERATOR = torch.Generator
# Those made for this device, by address.
OWN_GENERATORS = {}


class _AnyGenerator(type):
    """Stands for `torch.Generator`, which cannot be made for a device that is written in Python."""

    def __call__(cls, device="cpu"):
        if torch.device(device).type != NAME:
            return _TORCH_GENERATOR(device)
        generator = _TORCH_GENERATOR()
        return OWN_GENERATORS.setdefault(generator._cdata, generator)

    def __instancecheck__(cls, value):
        return isinstance(value, _TORCH_GENERATOR)


class Stream(torch.cpu.Stream):
    stream_id = device_index = device_type = 0

    def record_event(self):
        return torch.cpu.Event()


class DeviceModule(_DummyBackendModule):
    default_generators = (GENERATOR,)
    _initialized = True
    # All work is done at once, so streams and events are the CPU's empty ones.
    Stream, Event = Stream, torch.cpu.Event
    stream = staticmethod(torch.cpu.stream)

    def current_stream(self, device=None):
        return Stream()

    def init(self):
        pass

    def set_device(self, device):
        pass

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        syncs.note()

    def get_device_name(self, device=None):
        return "simulated GPU"

    def get_device_properties(self, device=None):
        return types.SimpleNamespace(name=self.get_device_name(), uuid=own_gpu(), total_memory=ALLOCATOR.capacity)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        GENERATOR.manual_seed((seed + _SEED_OFFSET) % 2**64)

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def mem_get_info(self, device=None):
        return max(0, ALLOCATOR.free_bytes()), ALLOCATOR.capacity

    def memory_allocated(self, device=None):
        return ALLOCATOR.used

    def max_memory_allocated(self, device=None):
        return ALLOCATOR.peak

    def reset_peak_memory_stats(self, device=None):
        ALLOCATOR.peak = ALLOCATOR.used

    def empty_cache(self):
        pass


def _never_pinned(empty):
    """torch would ask the device for pinned memory, and this one has none."""
    return functools.wraps(empty)(lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))


def register():
    module = DeviceModule()
    _setup_privateuseone_for_python_backend(NAME, backend_module=module)
    # torch would ask an allocator in C++.
    torch.accelerator.get_memory_info = module.mem_get_info
    for name in ("empty_cache", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"):
        setattr(torch.accelerator, name, getattr(module, name))
    torch.Generator = _AnyGenerator("Generator", (), {})
    torch.empty = _never_pinned(torch.empty)
    let_storages_shrink()
    let_storages_be_cloned()
