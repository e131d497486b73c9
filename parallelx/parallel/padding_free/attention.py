"""Keeps joined rows apart in attention, at the cost of each row's own length squared.

The model's own attention function does the work, under the mask that the model makes for one row alone. The rows reach
it among the model's keyword arguments, so a block that is recomputed in the backward has them too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from parallelx.parallel.padding_free.rows import JoinedRows

# The attention functions that take any number of rows, and a mask of four dims or none.
IMPLEMENTATIONS = ("sdpa", "eager")
# The keyword argument that carries the `JoinedRows`.
JOINED_ROWS = "joined_rows"
# Queries, keys and values are [rows, heads, positions, features], and the output is [rows, positions, heads, features].
_POSITIONS = 2
# The names under which the function's own first arguments may come.
_ARGUMENTS = ("query", "key", "value", "attention_mask")


@contextlib.contextmanager
def attending_by_row() -> Iterator[None]:
    """Around the forward and the backward of calls that `call_joined` makes. Other calls are left as they are."""
    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = _get_interface
    try:
        yield
    finally:
        del vars(ALL_ATTENTION_FUNCTIONS)["get_interface"]


def call_joined(forward: Callable, rows: JoinedRows, padded: dict[str, Any]) -> Any:
    """Call a model's `forward` on the joined form of its padded inputs."""
    with contextlib.ExitStack() as undo:
        for name in IMPLEMENTATIONS:
            make_mask = ALL_MASK_ATTENTION_FUNCTIONS[name]
            ALL_MASK_ATTENTION_FUNCTIONS[name] = functools.partial(_mask_of_one_row, make_mask, max(rows.spans))
            undo.callback(ALL_MASK_ATTENTION_FUNCTIONS.__delitem__, name)
        return forward(**rows.inputs(padded), **{JOINED_ROWS: rows})


def _mask_of_one_row(make_mask: Callable, length: int, **arguments: Any) -> Any:
    """A shorter row's mask is the top left corner of this one, under a sliding window too."""
    return make_mask(**arguments | {"q_length": length, "kv_length": length, "attention_mask": None})


def _get_interface(*args: Any, **kwargs: Any) -> Callable:
    function = type(ALL_ATTENTION_FUNCTIONS).get_interface(ALL_ATTENTION_FUNCTIONS, *args, **kwargs)
    return functools.partial(_attend, function)


def _attend(function: Callable, module: nn.Module, *args: Any, **options: Any) -> Any:
    rows = options.pop(JOINED_ROWS, None)
    if rows is None:
        return function(module, *args, **options)
    return _attend_joined(function, rows, module, *args, **options)


# A graph would hold for one batch's lengths alone.
@torch.compiler.disable
def _attend_joined(function: Callable, rows: JoinedRows, module: nn.Module, *args: Any, **options: Any) -> Any:
    query, key, value, mask, *rest = *args, *(options.pop(name, None) for name in _ARGUMENTS[len(args) :])

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        length = query.shape[_POSITIONS]
        own_mask = None if mask is None else mask[..., :length, :length]
        return function(module, query, key, value, own_mask, *rest, **options)[0]

    run = _row_by_row if rows.is_attended_singly else _in_one_call
    return run(attend, rows, query, key, value), None


def _row_by_row(attend: Callable, rows: JoinedRows, *operands: torch.Tensor) -> torch.Tensor:
    by_row = zip(*(each.split(rows.spans, _POSITIONS) for each in operands), strict=True)
    return torch.cat([attend(*row) for row in by_row], 1)


def _in_one_call(attend: Callable, rows: JoinedRows, *operands: torch.Tensor) -> torch.Tensor:
    """Pad the rows for attention alone. It is causal, so no token sees what follows its row's end."""
    there, back = rows.grid
    output = attend(*(each[0].transpose(0, 1)[there].transpose(1, 2) for each in operands))
    return output.flatten(0, 1)[back][None]
