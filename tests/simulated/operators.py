"""Runs each operator by its CPU kernel, and refuses what CUDA refuses: a CPU operand, or a CPU generator."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_map

from tests.simulated import NAME, syncs
from tests.simulated.device import GENERATOR, OWN_GENERATORS
from tests.simulated.memory import CPU, CPU_KERNEL, is_on_device, on_device, on_host, point_at

aten = torch.ops.aten
_LIBRARIES = []

# These change how memory is seen, and read none.
_VIEWS = [aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default]
_VIEWS += [aten.view_as_real.default, aten.view_as_complex.default]
_VIEWS += [aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor, aten.set_.source_Storage]
# torch has no general form of these.
_CPU_ONLY = [aten.convolution.default, aten.convolution_backward.default]
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The host needs their result, or its size.
_SYNCING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# The commonest entries of CUDA's autocast lists, which differ from the CPU's.
_IN_16_BITS = "linear addmm mm bmm baddbmm matmul einsum conv1d conv2d scaled_dot_product_attention".split()  # noqa: SIM905
_IN_FLOAT32 = "layer_norm group_norm softmax.int log_softmax.int nll_loss rsqrt exp log pow.Tensor_Scalar".split()  # noqa: SIM905


def _run(op, *args, **kwargs):
    name, originals = op._opname, {}

    def down(value):
        if isinstance(value, list | tuple):
            return [down(item) for item in value]
        if isinstance(value, torch.Generator) and value._cdata not in OWN_GENERATORS:
            raise RuntimeError(f"{name}: Expected a '{NAME}' device type for generator but found 'cpu'")
        if not isinstance(value, torch.Tensor):
            return CPU if isinstance(value, torch.device) else value
        if not value.is_cpu:
            alias = on_host(value)
            originals[id(alias)] = value, alias
            return alias
        if value.ndim and name in _INDEXING and is_on_device(args[0]) and not value.is_floating_point():
            syncs.note()
        elif value.ndim:
            raise RuntimeError(f"{name}: Expected all tensors to be on the same device, but found {NAME}:0 and cpu")
        return value

    def up(value):
        if isinstance(value, list | tuple):
            return type(value)(map(up, value))
        if id(value) not in originals:
            return on_device(value) if isinstance(value, torch.Tensor) else value
        original, _ = originals[id(value)]
        if original.shape != value.shape:
            point_at(original, on_device(value).untyped_storage(), value)
        return original

    is_masking = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
    if name in _SYNCING or is_masking:
        syncs.note()
    inputs, options = down(args), {key: down(value) for key, value in kwargs.items()}
    if name == "histc" and not inputs[0].is_floating_point():
        # Only CUDA's kernel counts integers.
        return up(op(inputs[0].double(), *inputs[1:], **options).to(inputs[0].dtype))
    if name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        inputs[-2:] = map(_in_tf32, inputs[-2:])
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        # A number that torch had wrapped in a tensor arrives as a number again, which takes another overload.
        return up((op.overloadpacket if name.startswith("bitwise_") else op)(*inputs, **options))


def _in_tf32(matrix):
    """Rounded to the 10 bits that TF32 keeps of float32's 23."""
    return (
        ((matrix.view(torch.int32) + 2**12) & -(2**13)).view(matrix.dtype) if matrix.dtype == torch.float32 else matrix
    )


@contextlib.contextmanager
def _own_generator():
    state = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(state)


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and not non_blocking:
        syncs.note()
    (target if target.is_cpu else on_host(target)).copy_(source if source.is_cpu else on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    if tuple(size) != tensor.shape:
        fresh = on_device(on_host(tensor).clone().resize_(size))
        point_at(tensor, fresh.untyped_storage(), fresh)
    return tensor


def _autocast(dtype, op, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)

    def cast(value):
        is_eligible = is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_eligible else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return op(*tree_map(cast, args), **tree_map(cast, kwargs))


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def register():
    everything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _LIBRARIES.extend([everything, kernels])
    names = [name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") if name.startswith("aten::")]
    chosen = {op: functools.partial(_run, op) for op in [*map(_operator, names), *_CPU_ONLY]}
    chosen |= {op: functools.partial(op.redispatch, CPU_KERNEL) for op in _VIEWS}
    chosen |= {aten._copy_from.default: _copy, aten.resize_.default: _resize}
    # So that `Module.to` and `parameter.data = ...` keep the parameter, and tied weights stay tied.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("_has_compatible_shallow_copy_type", lambda one, other: not (one.is_meta or other.is_meta), key)
    for op, kernel in chosen.items():
        kernels.impl(op, kernel, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for dtype, listed in ((None, _IN_16_BITS), (torch.float32, _IN_FLOAT32)):
        for op in map(_operator, listed):
            kernels.impl(op, functools.partial(_autocast, dtype, op), "AutocastPrivateUse1")
