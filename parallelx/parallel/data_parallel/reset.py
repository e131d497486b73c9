"""Makes FSDP forget a forward or backward that an exception has ended."""

from typing import Any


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
