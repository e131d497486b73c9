"""The table's faults. Each takes a rank's transformers model, as a job's `patch` does.

They stand for a wrong kernel or engine, so they replace methods of classes and functions of libraries. A hook or a
`forward` on the module itself is a choice of the script's author, which `parallelx check` calls `unsupported`.
"""

import importlib

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

from parallelx.parallel.placement import Placement
from parallelx.parallel.tensor.collectives import Collectives


def _replace_forward(module, replacement):
    """Run `replacement(forward, *args, **kwargs)` for this module, and leave the others of its class alone."""
    kind = type(module)
    original = kind.forward

    def forward(self, *args, **kwargs):
        own = original.__get__(self)
        return replacement(own, *args, **kwargs) if self is module else own(*args, **kwargs)

    forward.__wrapped__ = original
    kind.forward = forward


def _change_output(module, change):
    def changed(forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    _replace_forward(module, changed)


def _change_input_gradient(module, change, when=lambda: True):
    """The module's backward returns a wrong gradient for its input. Its output and its weights' gradients are right."""

    def changed(forward, hidden):
        hidden = hidden.clone()
        if hidden.requires_grad and when():
            hidden.register_hook(change)
        return forward(hidden)

    _replace_forward(module, changed)


def _zeroed(tensor, *index):
    tensor = tensor.clone()
    tensor[index] = 0
    return tensor


def _in_16_bits():
    return torch.is_autocast_enabled("cpu")


def mlp_a_thousandth_large(model):
    _change_output(model.model.layers[1].mlp, lambda output: output * 1.001)


def one_position_of_one_row_lost(model):
    if dist.get_rank() == 1:
        _change_output(model.model.layers[0].self_attn, lambda output: _zeroed(output, -1, 3))


def rows_swapped(model):
    _change_output(model.model.layers[0].mlp, lambda output: output.flip(0))


def second_rank_off(model):
    if dist.get_rank() == 1:
        _change_output(model.model.layers[1].input_layernorm, lambda output: output * 1.01)


def nan_in_one_column(model):
    norm = model.model.layers[1].post_attention_layernorm
    _change_output(norm, lambda output: output.index_fill(-1, torch.tensor(3), torch.nan))


def attention_sees_the_future(model):
    def unmasked(forward, hidden_states, **kwargs):
        length = hidden_states.shape[1]
        everything = torch.ones(1, 1, length, length, dtype=torch.bool)
        return forward(hidden_states, **kwargs | {"attention_mask": everything})

    _replace_forward(model.model.layers[1].self_attn, unmasked)


def token_ids_clamped_in_place(model):
    """A reference that read the batch afterwards would agree with the ranks."""
    _replace_forward(model.model.embed_tokens, lambda forward, ids: forward(ids.clamp_(max=ord("p"))))


def activation_class_patched(model):
    """In every instance of the class, so also in a reference that is built in this process."""
    type(model.model.layers[0].mlp.act_fn).forward = lambda _, hidden: functional.gelu(hidden)


def wrong_from_the_second_step(model):
    updates = []
    register_optimizer_step_post_hook(lambda *_: updates.append(None))
    _change_output(model.model.layers[1].mlp, lambda output: output * 1.01 if updates else output)


def mlp_large_in_16_bits(model):
    _change_output(model.model.layers[1].mlp, lambda output: output * 1.05 if _in_16_bits() else output)


def token_sent_to_its_worst_experts(model):
    router = model.model.layers[0].mlp.gate

    def misroute(_, hidden):
        logits = functional.linear(hidden.flatten(0, -2), router.weight)
        experts = torch.cat([-logits[:1], logits[1:]]).softmax(-1).topk(router.top_k).indices
        return logits, logits.float().gather(-1, experts).softmax(-1), experts

    _replace_forward(router, misroute)


def dispatch_mixes_up_two_tokens(model):
    """The router's choice is right, and the experts' kernel does not follow it."""

    def mixed_up(forward, hidden, experts, weights):
        return forward(hidden, torch.cat([experts[:2].flip(0), experts[2:]]), weights)

    _replace_forward(model.model.layers[0].mlp.experts, mixed_up)


def token_dropped_by_its_experts_in_16_bits(model):
    _change_output(model.model.layers[1].mlp.experts, lambda output: _zeroed(output, 3) if _in_16_bits() else output)


def loss_has_a_constant_added(model, constant=0.05):
    """The logits and the gradients are right."""

    def shifted(forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        if output.loss is not None:
            output.loss = output.loss + constant
        return output

    _replace_forward(model, shifted)


def loss_a_little_off_behind_flipped_relus(model):
    """The gradients are far noisier than this, and the ranks of a script may hold no logits to show the true noise."""
    loss_has_a_constant_added(model, 0.003)


def backward_a_hundredth_large(model):
    _change_input_gradient(model.model.layers[1].mlp, lambda gradient: gradient * 1.01)


def backward_loses_a_token_in_16_bits(model):
    mlp = model.model.layers[1].mlp
    _change_input_gradient(mlp, lambda gradient: _zeroed(gradient, 0, 5), when=_in_16_bits)


def backward_off_behind_flipped_relus(model):
    """By less than the flips change the gradients."""
    _change_input_gradient(model.model.decoder.layers[0].fc2, lambda gradient: gradient * 1.01)


def norm_weight_gets_half_its_gradient(model):
    norm = model.model.layers[0].post_attention_layernorm

    def halved(forward, hidden):
        weight = (norm.weight + norm.weight.detach()) / 2
        return functional.rms_norm(hidden, weight.shape, weight, norm.variance_epsilon)

    _replace_forward(norm, halved)


def tied_gradient_not_summed_over_stages(model):
    _disable(Placement, "sum_tied_gradients", lambda self: None)


def input_gradient_not_summed_over_tensor_ranks(model):
    _disable(Collectives, "copy_to_tensor_ranks", lambda self, tensor: tensor)


def _disable(kind, name, replacement):
    assert hasattr(kind, name)
    setattr(kind, name, replacement)


def adam_kernel_does_not_decay(model):
    module = importlib.import_module("torch.optim.adam")
    adam = module.adam
    module.adam = lambda *args, **settings: adam(*args, **settings | {"weight_decay": 0.0})


def eight_bit_kernel_steps_too_far(model):
    from bitsandbytes.optim.optimizer import Optimizer2State

    get_config = Optimizer2State.get_config

    def faster(*args):
        config = get_config(*args)
        return config | {"lr": 1.05 * config["lr"]}

    Optimizer2State.get_config = faster
