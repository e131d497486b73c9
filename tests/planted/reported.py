"""Silent bugs that were reported against other engines. Each patch has the effect that its report describes."""

import torch

from .tools import (
    after_step,
    before_step,
    every,
    fault,
    is_16_bit,
    on_gradient,
    on_output,
    on_weight_gradient,
    set_options,
    zeroed,
)


@fault("gpt2 task=forward parallel=tp2", "h.1.attn.c_proj", "awslabs/slapo#10")
def row_bias_on_every_rank(model):
    layer = model.transformer.h[1].attn.c_proj
    on_output(layer, lambda output: output + layer.bias)


@fault("llama task=forward parallel=tp2", "layers.0.mlp", "lightseekorg/tokenspeed#80")
def whole_mlp_summed_over_ranks(model):
    for layer in model.model.layers:
        on_output(layer.mlp, lambda output: output * 2)


@fault("phi3 task=forward", "layers.0.mlp.gate_up_proj", "NVIDIA-NeMo/Automodel#1324")
def fused_projection_cut_in_halves(model):
    for layer in model.model.layers:
        on_output(layer.mlp.gate_up_proj, lambda x: torch.cat([x.chunk(4, -1)[at] for at in (0, 2, 1, 3)], -1))


@fault("bloom task=forward", "h.0.self_attention", "bigscience-workshop/Megatron-DeepSpeed#227")
def alibi_of_the_first_rank(model):
    def first_half_twice(module, args, kwargs):
        alibi = kwargs["alibi"].unflatten(0, (-1, module.num_heads))
        return args, kwargs | {"alibi": alibi[:, : module.num_heads // 2].repeat(1, 2, 1, 1).flatten(0, 1)}

    for block in model.transformer.h:
        block.self_attention.register_forward_pre_hook(first_half_twice, with_kwargs=True)


@fault("llama task=forward model.config.num_key_value_heads=2", "layers.0.self_attn", "ekzhang/jax-js#180")
def key_heads_tiled_not_repeated(model):
    def attend(query, key, value, *args, enable_gqa=False, **kwargs):
        heads = torch.arange(query.shape[1]) % 2 * (key.shape[1] // 2)
        return attention(query, key[:, heads], value[:, heads], *args, **kwargs)

    attention = torch.nn.functional.scaled_dot_product_attention
    torch.nn.functional.scaled_dot_product_attention = attend


@fault("llama task=generate task.max_new_tokens=4", "layers.0.self_attn", "huggingface/optimum-neuron#264")
def padding_mask_ignored_in_generation(model):
    def without_mask(_, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    model.model.register_forward_pre_hook(without_mask, with_kwargs=True)


@fault("llama task=forward dtype=bfloat16 task.seq_len=256", "rotary_emb", "sgl-project/sglang-jax#1472")
def rotary_frequencies_rounded(model):
    rotary = model.model.rotary_emb
    rotary.inv_freq = rotary.inv_freq.to(model.dtype).float()


@fault("llama task=forward dtype=float16 task.seq_len=256", "rotary_emb", "EleutherAI/gpt-neox#1003")
def rotary_angles_in_16_bits(model):
    def forward(hidden, position_ids):
        angles = (position_ids.unsqueeze(-1).to(hidden.dtype) * rotary.inv_freq.to(hidden.dtype)).repeat(1, 1, 2)
        return angles.cos(), angles.sin()

    rotary = model.model.rotary_emb
    rotary.forward = forward


@fault("llama task=train", "model.norm.weight", "NVIDIA/Megatron-LM#1446")
def final_norm_gradient_of_half_the_sequence(model):
    def forward(hidden):
        half, weight = hidden.shape[1] // 2, norm.weight
        normed = hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + norm.variance_epsilon)
        return torch.cat([normed[:, :half] * weight, normed[:, half:] * weight.detach()], 1)

    norm = model.model.norm
    norm.forward = forward


@fault("llama task=train", "post_attention_layernorm", "EleutherAI/gpt-neox#1259")
def norm_gradients_averaged_not_summed(model):
    for layer in model.model.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            on_weight_gradient(norm.weight, lambda gradient: gradient / 2)


@fault("gpt2 task=train parallel=tp2", "h.3.mlp.c_proj.bias", "pytorch/torchtitan#4332")
def row_bias_gradient_divided_by_ranks(model):
    for block in model.transformer.h:
        on_weight_gradient(block.mlp.c_proj.bias, lambda gradient: gradient / 2)


@fault("gpt2 task=train", "wte", "NVIDIA/Megatron-LM#844")
def tied_gradient_from_wrong_partitions(model):
    on_weight_gradient(model.transformer.wte.weight, lambda gradient: zeroed(gradient, slice(50)) / 2 + gradient / 2)


@fault("llama task=train", "layers.3.self_attn", "NVIDIA/TransformerEngine#1557")
def attention_gradient_misses_a_chunk(model):
    for layer in model.model.layers:
        on_gradient(layer.self_attn.v_proj, lambda gradient: zeroed(gradient, slice(None), slice(8, None)))


@fault("llama task=train task.accumulate=2", "step 1", "allenai/open-instruct#1498")
def only_the_last_micro_batch_counts(model):
    for parameter in model.parameters():
        is_last = every(2)
        on_weight_gradient(parameter, lambda gradient, is_last=is_last: gradient * is_last())


@fault("llama task=train task.accumulate=2", "step 1", "NVIDIA-NeMo/RL#84")
def micro_batches_summed_not_averaged(model):
    on_gradient(model.lm_head, lambda gradient: gradient * 2)


@fault("llama task=train dtype=bfloat16", "step 2", "deepspeedai/DeepSpeed#7839")
def gradients_never_cleared_in_bfloat16(model):
    when, earlier = is_16_bit(model), {}
    before_step(lambda _: earlier.update({each: each.grad.clone() for each in model.parameters()}))
    for parameter in model.parameters():
        on_weight_gradient(parameter, lambda gradient, own=parameter: gradient + earlier.get(own, 0), when)


@fault("llama task=train dtype=bfloat16 task.clip=0.1", "step 1", "deepspeedai/DeepSpeed#3790")
def clipping_off_in_bfloat16(model):
    unclipped = {}
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient, own=parameter: unclipped.update({own: gradient.clone()}))
    before_step(lambda _: [each.grad.copy_(unclipped[each]) for each in model.parameters()], is_16_bit(model))


@fault("llama task=train task.lr=1e-2 task.weight_decay=0.1", "step 1", "huggingface/transformers#14539")
def decay_after_the_step(model):
    set_options(weight_decay=0.0)
    after_step(lambda _: [each.mul_(1 - 1e-2 * 0.1) for each in model.parameters()])


@fault("llama task=train", "step 1", "aiqm/torchani#261")
def epsilon_scaled_by_bias_correction(model):
    set_options(eps=1e-6 / (1 - 0.999) ** 0.5)


@fault("gpt2 task=train", "step 1", "PaddlePaddle/PaddleCustomDevice#1202")
def undecayed_parameters_not_stepped(model):
    before_step(lambda _: [setattr(each, "grad", None) for each in model.parameters() if each.ndim == 1])


@fault("mixtral task=train", "layers.3.mlp.experts", "pytorch/pytorch#160285")
def expert_gradients_doubled(model):
    for name, parameter in model.named_parameters():
        if "experts" in name:
            on_weight_gradient(parameter, lambda gradient: gradient * 2)


@fault("mixtral task=train", "layers.3.mlp.gate", "NVIDIA-NeMo/Automodel#2995")
def router_detached_from_the_loss(model):
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: (*args[:2], args[2].detach()))
