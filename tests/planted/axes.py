"""Silent bugs of other engines' context, sequence and expert axes, put into ours.

These change parallelx's own code in the ranks, so unlike the other faults they fit the torch backend alone.
"""

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from parallelx.parallel import placement
from parallelx.parallel.chunked_loss import logits
from parallelx.parallel.context import attention, mixers
from parallelx.parallel.context.partition import TensorPartition
from parallelx.parallel.expert import ExpertAxis

from .tools import fault


def _wrap(holder, name, wrapper):
    original = getattr(holder, name)
    setattr(holder, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def drop_the_mask(_model=None):
    """Attention is then plainly causal."""

    def without_mask(original, self, partition, function, module, _mask, *rest):
        original(self, partition, function, module, None, *rest)

    _wrap(attention._Attention, "__init__", without_mask)


@fault(
    "mistral task=forward parallel=cp2 model.config.sliding_window=5",
    "layers.0.self_attn",
    "huggingface/accelerate#4177",
)
def sliding_window_lost_across_a_cut(model):
    drop_the_mask()


@fault("qwen3_next task=forward parallel=cp2", "layers.0.linear_attn", "huggingface/accelerate#4177")
def recurrent_state_lost_across_a_cut(model):
    def without_state(module, _signature):
        forward = module.forward
        return lambda *args, **kwargs: forward(*args, **kwargs | {"attention_mask": None})

    mixers.gathering = without_state
    # The next call plans it again.
    del model.model.layers[0].linear_attn.forward


@fault("llama task=train task.seq_len=15 parallel=cp2", "lm_head", "NVIDIA/TransformerEngine#1930")
def no_label_across_a_cut(model):
    """As if each rank shifted its own labels."""

    def shifted_after_the_cut(original, self, targets, transforms):
        rows = targets.view(self.hidden.shape[:-1]).clone()
        rows[:, [stop - 1 for spans in self.hidden.partition.cut.ranges for _, stop in spans]] = logits.NO_TARGET
        return original(self, rows.flatten(), transforms)

    _wrap(logits._HeadCall, "summed_loss", shifted_after_the_cut)


@fault("llama task=train parallel=cp2_tp2", "the number of ranks", "huggingface/transformers#39648")
def loss_times_the_context_and_tensor_ranks(model):
    _wrap(logits._HeadCall, "summed_loss", lambda original, self, *args: original(self, *args) * self.mesh.world.size)


@fault("mixtral task=train parallel=ep2", "experts", "pytorch/pytorch#160285")
def expert_gradients_not_averaged(model):
    _wrap(ExpertAxis, "_send", lambda original, self, rows, sizes, _factor: original(self, rows, sizes, 1))


@fault("mixtral task=train parallel=ep2", "layers.3", "huggingface/transformers#48687")
def router_gradient_of_own_experts_only(model):
    def partly_detached(original, self, name, stack, forward, tokens, chosen, weights):
        start, stop = self._shards[name][self._group.rank]
        weights = weights.where((chosen >= start) & (chosen < stop), weights.detach())
        return original(self, name, stack, forward, tokens, chosen, weights)

    for layer in model.model.layers:
        dispatch = layer.mlp.experts.forward
        layer.mlp.experts.forward = lambda *args, at=dispatch: partly_detached(
            ExpertAxis._dispatch, at.func.__self__, *at.args, *args
        )


@fault(
    "mixtral task=train task.batch_size=1 task.seq_len=2 task.weight_decay=0.1 parallel=ep2",
    "experts",
    "NVIDIA-NeMo/Automodel#2995",
)
def idle_experts_not_updated(model):
    """Neither decayed nor moved by their momentum."""
    stacks = [parameter for name, parameter in model.named_parameters() if ".experts." in name]
    before = []

    def remember(*_):
        before[:] = [(each.detach().clone(), each.grad.flatten(1).abs().sum(1) == 0) for each in stacks]

    def restore(*_):
        for parameter, (values, is_idle) in zip(stacks, before, strict=True):
            parameter.data[is_idle] = values[is_idle]

    register_optimizer_step_pre_hook(remember)
    register_optimizer_step_post_hook(restore)


@fault("mixtral task=train parallel=ep2", "gradient norm", "NVIDIA/Megatron-LM#5916")
def one_ranks_experts_in_the_norm(model):
    def as_if_replicated(original, self):
        self.copies = lambda _name: self._mesh.copies
        try:
            return original(self)
        finally:
            del self.copies

    _wrap(placement.Placement, "gradient_norm", as_if_replicated)


@fault("llama task=train parallel=tp2_sp", "norm.weight", "NVIDIA/Megatron-LM#599")
def norm_gradients_of_own_positions_only(model):
    TensorPartition.spread = lambda _self, value: value
