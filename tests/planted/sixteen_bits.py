"""Faults that exist only in 16 bits, so that the job's second run in float32 cannot find them."""

import torch

from .tools import (
    after_step,
    fault,
    is_16_bit,
    is_rank,
    on_gradient,
    on_input,
    on_output,
    on_weight_gradient,
    scale_gradients,
    set_options,
    steps_taken,
    zeroed,
)

FORWARD, TRAIN = "llama task=forward dtype=bfloat16", "llama task=train dtype=bfloat16"
GENERATE = "llama task=generate task.max_new_tokens=6 dtype=bfloat16"
EXPERTS = "mixtral task=forward dtype=bfloat16"


@fault(GENERATE, "lm_head")
def best_token_lost(model):
    def lose(logits):
        return logits.scatter(-1, logits.argmax(-1, keepdim=True), logits.amin(-1, keepdim=True))

    on_output(model.lm_head, lose, is_16_bit(model))


@fault(f"{FORWARD} task.seq_len=256", "lm_head")
def last_position_zero(model):
    on_output(model.lm_head, lambda logits: zeroed(logits, 0, -1), is_16_bit(model))


@fault(f"{FORWARD} model.config.vocab_size=8000", "lm_head")
def one_column_zero(model):
    on_output(model.lm_head, lambda logits: zeroed(logits, ..., 4000), is_16_bit(model))


@fault(f"{FORWARD} parallel=tp2", "layers.2.self_attn")
def one_head_lost(model):
    attention = model.model.layers[2].self_attn
    on_input(attention.o_proj, lambda heads: zeroed(heads, ..., slice(attention.head_dim)), is_16_bit(model))


@fault(f"{FORWARD} parallel=pp2", "layers.2.mlp")
def mlp_3_percent_large(model):
    on_output(model.model.layers[2].mlp, lambda output: output * 1.03, is_16_bit(model))


@fault(FORWARD, "layers.2.mlp")
def mlp_1_percent_large(model):
    on_output(model.model.layers[2].mlp, lambda output: (output.float() * 1.01).to(output.dtype), is_16_bit(model))


@fault(FORWARD, "layers.2.mlp")
def mlp_half_a_percent_large(model):
    on_output(model.model.layers[2].mlp, lambda output: (output.float() * 1.005).to(output.dtype), is_16_bit(model))


@fault("llama task=forward dtype=float16", "layers.1.mlp")
def bfloat16_inside_float16(model):
    on_output(model.model.layers[1].mlp, lambda output: output.bfloat16().half(), is_16_bit(model))


@fault(FORWARD, "layers.1.mlp.down_proj")
def product_in_8_bits(model):
    on_input(model.model.layers[1].mlp.down_proj, lambda x: x.to(torch.float8_e4m3fn).to(x.dtype), is_16_bit(model))


@fault(FORWARD, "layers.1.self_attn")
def attention_scale_10_percent_off(model):
    model.model.layers[1].self_attn.scaling *= 1.1 if is_16_bit(model)() else 1


@fault(FORWARD, "layers.0.input_layernorm")
def norm_epsilon_raised(model):
    if is_16_bit(model)():
        model.model.layers[0].input_layernorm.variance_epsilon = 1e-3


@fault(FORWARD, "layers.1")
def residual_scaled(model):
    on_output(model.model.layers[1], lambda output: output * 1.03, is_16_bit(model))


@fault("gpt2 task=forward dtype=bfloat16 parallel=dp2", "h.2.mlp.c_proj")
def bias_missing(model):
    layer = model.transformer.h[2].mlp.c_proj
    on_output(layer, lambda output: output - layer.bias, is_16_bit(model))


@fault(GENERATE, "layers.1.mlp")
def wrong_only_when_decoding(model):
    on_output(model.model.layers[1].mlp, lambda x: x * (1.05 if x.shape[1] == 1 else 1), is_16_bit(model))


@fault(GENERATE, "layers.2.self_attn")
def cache_in_8_bits(model):
    def quantize(module, _args, kwargs, _output):
        layer = next(each for each in kwargs.values() if hasattr(each, "layers")).layers[module.layer_idx]
        layer.values = layer.values.to(torch.float8_e5m2).to(layer.values.dtype)

    if is_16_bit(model)():
        model.model.layers[2].self_attn.register_forward_hook(quantize, with_kwargs=True)


@fault(EXPERTS, "layers.0.mlp")
def one_token_sent_to_its_worst_experts(model):
    def top_k(scores, *args, **kwargs):
        indices = original(torch.cat([-scores[:1], scores[1:]]), *args, **kwargs).indices
        return scores.gather(-1, indices), indices

    original = torch.topk
    torch.topk = top_k if is_16_bit(model)() else original


@fault(EXPERTS, "layers.1.mlp.experts")
def one_token_dropped_by_its_experts(model):
    on_output(model.model.layers[1].mlp.experts, lambda output: zeroed(output, 3), is_16_bit(model))


@fault(TRAIN, "layers.2.mlp")
def backward_3_percent_large(model):
    on_gradient(model.model.layers[2].mlp.down_proj, lambda gradient: gradient * 1.03, is_16_bit(model))


@fault(f"{TRAIN} parallel=tp2", "layers.1.mlp.up_proj")
def one_gradient_4_percent_large(model):
    on_weight_gradient(model.model.layers[1].mlp.up_proj.weight, lambda gradient: gradient * 1.04, is_16_bit(model))


@fault(TRAIN, "layers.1.self_attn")
def one_token_gets_no_gradient(model):
    on_gradient(model.model.layers[1].self_attn.o_proj, lambda gradient: zeroed(gradient, 0, 5), is_16_bit(model))


@fault(TRAIN, "step 3")
def one_gradient_halved_in_step_3(model):
    when, taken = is_16_bit(model), steps_taken()
    weight = model.model.layers[0].mlp.gate_proj.weight
    on_weight_gradient(weight, lambda gradient: gradient / 2, lambda: when() and taken() == 2)


@fault("llama task=train dtype=float16", "step 1")
def loss_scale_not_undone(model):
    scale_gradients(model, lambda: 1024.0, is_16_bit(model))


@fault(TRAIN, "step 1")
def master_weights_rounded(model):
    after_step(lambda _: [each.copy_(each.bfloat16()) for each in model.parameters()], is_16_bit(model))


@fault(TRAIN, "step 2")
def moments_rounded(model):
    def round_moments(optimizer):
        for state in optimizer.state.values():
            state["exp_avg"].copy_(state["exp_avg"].bfloat16())

    after_step(round_moments, is_16_bit(model))


@fault(TRAIN, "step 1")
def no_decay_in_mixed_precision(model):
    set_options(is_16_bit(model), weight_decay=0.0)


# So many rows that the modules inside the blocks are recorded at a few positions only.
SAMPLED = f"{TRAIN} task.steps=1 task.batch_size=40 task.seq_len=256 parallel=dp2"


def scaled(tensor, factor, *index):
    tensor = tensor.clone()
    tensor[index] *= factor
    return tensor


@fault(SAMPLED, "layers.1.mlp")
def one_row_of_many_5_percent_large(model):
    is_coarse = is_16_bit(model)
    on_output(model.model.layers[1].mlp, lambda output: scaled(output, 1.05, 7), lambda: is_coarse() and is_rank(1))


@fault(SAMPLED, "layers.2.mlp")
def one_position_of_many_10_percent_large(model):
    is_coarse = is_16_bit(model)
    on_output(model.model.layers[2].mlp, lambda output: scaled(output, 1.1, 3, 201), lambda: is_coarse() and is_rank(0))


@fault(SAMPLED, "layers.2")
def one_position_of_many_without_gradient(model):
    is_coarse = is_16_bit(model)
    on_gradient(model.model.layers[2], lambda gradient: zeroed(gradient, 3, 20), lambda: is_coarse() and is_rank(0))


@fault(f"{TRAIN} task.steps=1 task.seq_len=256 model.config.num_hidden_layers=40", "layers.37.mlp")
def one_block_of_many_2_percent_large(model):
    on_output(model.model.layers[37].mlp, lambda output: (output.float() * 1.02).to(output.dtype), is_16_bit(model))
