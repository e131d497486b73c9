"""What FSDP2 has no public way to do. All use of its parameter groups is here.

Its `MixedPrecisionPolicy` is fixed when a module is sharded, and covers norms and embeddings too. A model would then
compute other numbers than one device does under autocast, and could never run in float32 again.
"""

from collections.abc import Collection
from typing import Any

import torch

from parallelx.errors import UserError
from parallelx.utils.internals import changed

# Where FSDP keeps a parameter's gathered form.
_GATHERED = ("all_gather_outputs", "_unsharded_param")


class Unit:
    """The parameters that FSDP gathers at once. Each is gathered in its own dtype, and all are summed in float32."""

    def __init__(self, module: Any, sharded: dict[str, torch.Tensor], castable: Collection[str]) -> None:
        self._group = module._get_fsdp_state()._fsdp_param_group
        names = {parameter: name for name, parameter in sharded.items()}
        self._parameters = {names[each.sharded_param]: each for each in self._group.fsdp_params}
        self._castable = [each for name, each in self._parameters.items() if name in castable]
        self._autocast: torch.dtype | None = None
        # The gathered forms for the other dtypes, which hold no memory. A graph may still lead to them.
        self._set_aside: dict[torch.dtype | None, list[dict[str, Any]]] = {}
        # The names of those that have had a gradient on this rank.
        self.used: set[str] = set()
        self._has_reduced = False
        _check_declared(type(self._group), "_reduce_dtype")
        _check_declared(type(self._group.fsdp_params[0]), "param_dtype", "_unsharded_param")
        self._reduce, self._group.post_backward = self._group.post_backward, self._after_backward

    def reshard(self) -> None:
        # A gather that was started early and never used would be taken for the next step's weights.
        self._group.wait_for_unshard()
        self._group.reshard()

    def check_trained_dtypes(self) -> None:
        """Refuse a parameter that was unfrozen beside trained ones of another dtype. FSDP reduces them as one."""
        shards = {name: each.sharded_param for name, each in self._parameters.items()}
        examples = {shard.dtype: name for name, shard in shards.items() if shard.requires_grad}
        if len(examples) > 1:
            listed = " and ".join(f"{name} ({dtype})" for dtype, name in examples.items())
            raise UserError(
                f"{listed} both train now, but FSDP has sharded them together, and needs one dtype for their "
                "gradients. Set requires_grad before parallelize."
            )

    def check_reduced(self) -> None:
        """Raise if FSDP has made gradients without `_after_backward`. They would be dropped as unused."""
        if not self._has_reduced and any(each.sharded_param.grad is not None for each in self._parameters.values()):
            raise changed("torch", "FSDPParamGroup.post_backward")

    def gather_for(self, autocast: torch.dtype | None) -> None:
        """From now on, gather the castable weights in this dtype, or with None in their own. They must be sharded."""
        # A module's `unshard` would initialise the group again, and so reset these dtypes under the gathered forms.
        _reset(self._group, lazy_init=lambda: None)
        if autocast == self._autocast:
            return
        self._set_aside[self._autocast] = [
            {key: vars(each).pop(key) for key in _GATHERED if key in vars(each)} for each in self._castable
        ]
        forms = self._set_aside.pop(autocast, None) or [{"all_gather_outputs": []} for _ in self._castable]
        for each, form in zip(self._castable, forms, strict=True):
            vars(each).update(form, param_dtype=autocast if each.orig_dtype == torch.float32 else None)
        self._autocast = autocast

    def _after_backward(self, *_: Any) -> None:
        """Give FSDP a float32 gradient for every trained parameter, also for one that only another rank has used."""
        trained = {
            name: each
            for name, each in self._parameters.items()
            if each.sharded_param.requires_grad and hasattr(each, "_unsharded_param")
        }
        used = [name for name, each in trained.items() if each.unsharded_param.grad is not None]
        self.used.update(used)
        # Every backward ends with this call for all units, those of a rank's other pipeline stage too.
        if not used and self._group._training_state.name == "IDLE":
            trained = {}
        grad_dtypes = {each.unsharded_param: each.unsharded_param.grad_dtype for each in trained.values()}
        for each in trained.values():
            gathered = each.unsharded_param
            wide = torch.promote_types(each.orig_dtype, torch.float32)
            gradient = gathered.new_zeros(gathered.shape, dtype=wide) if gathered.grad is None else gathered.grad
            gathered.grad_dtype = None
            gathered.grad = gradient.to(wide)
            self._group._orig_dtype, self._group._reduce_dtype = each.orig_dtype, wide
        self._reduce()
        for gathered, dtype in grad_dtypes.items():
            if gathered.grad is not None:
                raise changed("torch", "FSDPParamGroup.post_backward")
            gathered.grad_dtype = dtype
        self._has_reduced |= bool(trained)


def _check_declared(kind: type, *names: str) -> None:
    """Raise unless FSDP's class still has these fields. Assigning to one that it has dropped would do nothing."""
    for name in names:
        if name not in kind.__annotations__:
            raise changed("torch", f"{kind.__name__}.{name}")


def reset_fsdp(model: Any) -> None:
    """Make FSDP forget a forward or backward that an exception has ended."""
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
        return
    # Older versions of torch have no such method.
    root = model._get_fsdp_state()
    context, comms = root._state_ctx, root._comm_ctx
    idle = type(root._training_state).IDLE
    for state in context.all_states:
        _reset(state, _training_state=idle)
        if group := state._fsdp_param_group:
            _reset(group, _training_state=idle, _partial_reduce_output=None)
            group.finalize_backward()
            group.reshard()
    comms.post_forward_order.clear()
    _reset(context, iter_forward_root=None, post_backward_final_callback_queued=False)


def _reset(holder: Any, **values: Any) -> None:
    """Set private fields. Each is read first, so that one which torch has dropped raises."""
    for name, value in values.items():
        getattr(holder, name)
        setattr(holder, name, value)
