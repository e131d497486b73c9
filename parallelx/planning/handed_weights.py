"""Finds the layers whose weights a model's source hands to a function, such as a fused kernel.

A kernel may run only on a GPU, or only in training, where the sketch never sees it. It would get one rank's shard.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator

from torch import nn

from parallelx.models.kernels import has_no_kernel
from parallelx.models.structure import join

# These read no values, or only those of another tensor.
_HARMLESS = ("isinstance", "hasattr", "getattr", "len", "type", "size", "dim", "numel", "to", "type_as")
_CONVERSIONS = ("float", "half", "bfloat16", "to", "t", "T", "transpose", "contiguous", "detach", "data")


def handed_weights(model: nn.Module) -> set[str]:
    """The names of the parameters that some module's `forward` passes to a function, past their own layer."""
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    found = set()
    for name, module in model.named_modules():
        if module._modules and not isinstance(module, nn.ModuleList):
            forward = getattr(module.forward, "__func__", module.forward)
            found |= {join(name, path) for path in _handed_by(type(module), forward) if "." in path}
    return found & parameters


def _handed_by(kind: type, forward: Callable) -> Iterator[str]:
    """The attribute paths, from `self`, in the calls of `forward` and of the methods that it uses."""
    pending, seen = [forward], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function) or function in seen or function.__module__.startswith("torch."):
            continue
        seen.add(function)
        names = function.__code__.co_names
        pending += [method for name in names if inspect.isfunction(method := getattr(kind, name, None))]
        for callee, path, is_converted in _arguments(function):
            # Without its package, the function is transformers' own, and the sketch shows what that reads.
            if is_converted or not has_no_kernel(function.__globals__.get(callee)):
                yield path


@functools.cache
def _arguments(function: Callable) -> list[tuple[str, str, bool]]:
    """For each argument that is an attribute of `self`: the callee, the path, and whether it is converted first."""
    if not any("weight" in name or "bias" in name or "proj" in name for name in function.__code__.co_names):
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return []
    found = []
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        callee = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        if callee not in _HARMLESS and not callee.endswith("_like"):
            for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
                found += [(callee, *each) for each in _paths(argument)]
    return found


def _paths(node: ast.expr, is_converted: bool = False) -> Iterator[tuple[str, bool]]:
    match node:
        case ast.IfExp(body=body, orelse=orelse):
            yield from _paths(body, is_converted)
            yield from _paths(orelse, is_converted)
        case ast.Call(func=ast.Attribute(value=value, attr=name)) | ast.Attribute(value=value, attr=name) if (
            name in _CONVERSIONS
        ):
            yield from _paths(value, True)
        case ast.Attribute() if (text := ast.unparse(node)).startswith("self."):
            yield text.removeprefix("self."), is_converted
