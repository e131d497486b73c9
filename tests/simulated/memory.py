"""The device's memory: host memory under another label, counted as an allocator would count it."""

import ctypes
import functools
import os
import weakref

import torch

from tests.simulated import NAME
from tests.simulated.ledger import Ledger

CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# DLPack's number for a vendor's device, and where a capsule has that.
_EXTENSION_DEVICE, _DEVICE_OFFSET = 12, 8
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Allocator:
    """Counts this process's tensors. They must fit on its GPU beside those of other processes."""

    def __init__(self):
        self.used = self.peak = 0
        self._sizes = {}
        os.register_at_fork(after_in_child=self._leave_to_parent)

    @property
    def capacity(self):
        return int(float(os.environ.get("SIMULATED_GPU_BYTES", 16e9)))

    def free_bytes(self):
        self._ledger.forget_the_dead()
        return self.capacity - self._ledger.held_by_all()

    def set_size(self, address, size):
        change = size - self._sizes.get(address, 0)
        # Claimed first, so that two processes cannot both take the last bytes.
        self._ledger.hold(self.used + change)
        if change > 0 and self._ledger.held_by_all() > self.capacity and self.free_bytes() < 0:
            self._ledger.hold(self.used)
            raise torch.OutOfMemoryError(f"The simulated GPU is out of memory. Tried to allocate {change} bytes.")
        self._sizes[address] = size
        self.used += change
        self.peak = max(self.peak, self.used)

    def size_at(self, address):
        return self._sizes[address]

    def free(self, address):
        self.used -= self._sizes.pop(address)
        self._ledger.hold(self.used)

    @functools.cached_property
    def _ledger(self):
        return Ledger()

    def _leave_to_parent(self):
        """A fork holds none of its parent's memory, and needs a row of its own."""
        self.used = self.peak = 0
        self._sizes = dict.fromkeys(self._sizes, 0)
        vars(self).pop("_ledger", None)


ALLOCATOR = Allocator()


def is_on_device(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu and value.device.type == NAME


def on_host(tensor):
    """The same memory as a CPU tensor."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return alias.set_(_host_storage(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(tensor):
    """Hand a fresh CPU tensor's memory to the device."""
    whole = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(tensor.untyped_storage())
    whole = whole if whole.numel() else torch.empty(1, dtype=tensor.dtype, device=CPU)
    storage = whole.untyped_storage()
    if not hasattr(storage, "owner"):
        ALLOCATOR.set_size(storage.data_ptr(), storage.nbytes())
        weakref.finalize(storage, ALLOCATOR.free, storage.data_ptr()).atexit = False
        storage.owner = None
    capsule = torch.utils.dlpack.to_dlpack(whole)
    (ctypes.c_int32 * 2).from_address(_address_of(capsule, b"dltensor") + _DEVICE_OFFSET)[:] = _EXTENSION_DEVICE, 0
    result = torch._C._from_dlpack(capsule)
    point_at(result, result.untyped_storage(), tensor)
    return result


def point_at(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *place)


def let_storages_shrink():
    """FSDP frees gathered weights by resizing their storage to nothing. Here they turn to NaN, and stop counting."""
    size, resize = torch.UntypedStorage.size, torch.UntypedStorage.resize_

    def counted_size(storage):
        return ALLOCATOR.size_at(storage.data_ptr()) if storage.device.type == NAME else size(storage)

    def counted_resize(storage, nbytes):
        if storage.device.type != NAME:
            return resize(storage, nbytes)
        assert nbytes <= storage.nbytes(), "the simulated GPU cannot grow a storage"
        ALLOCATOR.set_size(storage.data_ptr(), nbytes)
        _host_storage(storage).fill_(255)
        return storage

    torch.UntypedStorage.size, torch.UntypedStorage.resize_ = counted_size, counted_resize


def let_storages_be_cloned():
    """For `copy.deepcopy`. torch would ask an allocator for the memory, and this device has none."""
    clone = torch.UntypedStorage.clone

    def cloned(storage):
        if storage.device.type != NAME:
            return clone(storage)
        copied = torch.empty(0, dtype=torch.uint8, device=CPU).set_(clone(_host_storage(storage)))
        return on_device(copied).untyped_storage()

    torch.UntypedStorage.clone = cloned


def _host_storage(storage):
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias.owner = storage
    return alias
