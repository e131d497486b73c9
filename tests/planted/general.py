"""Faults at any dtype: small ones, late ones, and ones in a single row or on a single rank."""

import torch
import torch.distributed as dist

from .tools import (
    after_step,
    before_step,
    fault,
    on_gradient,
    on_output,
    on_weight_gradient,
    scale_gradients,
    set_options,
    steps_taken,
    zeroed,
)

LONG = "llama task=train task.steps=25 task.lr=1e-2 model.config.num_hidden_layers=2"


@fault("llama task=forward", "layers.2.mlp")
def mlp_off_by_a_ten_thousandth(model):
    on_output(model.model.layers[2].mlp, lambda output: output * 1.0001)


@fault("gpt2 task=forward", "h.1.mlp.act")
def exact_gelu_for_the_approximate(model):
    model.transformer.h[1].mlp.act.forward = torch.nn.functional.gelu


@fault("llama task=forward parallel=dp2", "layers.1.mlp")
def rows_swapped(model):
    on_output(model.model.layers[1].mlp, lambda output: output.flip(0))


@fault("llama task=forward parallel=tp2", "layers.1.mlp.down_proj")
def one_ranks_part_only(model):
    layer = model.model.layers[1].mlp.down_proj
    layer.forward = lambda hidden: hidden @ layer.weight.T


@fault("llama task=forward parallel=tp2", "layers.2.input_layernorm")
def second_rank_off(model):
    on_output(model.model.layers[2].input_layernorm, lambda output: output * (1 + 0.001 * dist.get_rank()))


@fault("bert task=forward", "word_embeddings")
def embedding_rows_shifted(model):
    weight = model.get_input_embeddings().weight
    weight.data = weight.data.roll(1, 0)


@fault("t5 task=forward", "decoder.block.1.layer.1")
def cross_attention_skipped(model):
    on_output(model.decoder.block[1].layer[1].EncDecAttention, torch.zeros_like)


@fault(f"{LONG} seed=4", "step 2")
def gradients_grow_from_step_2(model):
    taken = steps_taken()
    for parameter in model.parameters():
        on_weight_gradient(parameter, lambda gradient: gradient * 1.01, lambda: taken() > 0)


@fault(LONG, "layers.1.self_attn.q_proj")
def one_gradient_zero(model):
    on_weight_gradient(model.model.layers[1].self_attn.q_proj.weight, torch.zeros_like)


@fault(LONG, "step 17")
def one_late_step_half_as_long(model):
    taken = steps_taken()
    before_step(lambda optimizer: optimizer.param_groups[0].update(lr=5e-3 if taken() == 16 else 1e-2))


@fault(LONG, "step 11")
def moments_lost_after_step_10(model):
    taken = steps_taken()
    after_step(lambda optimizer: optimizer.state.clear(), lambda: taken() == 10)


@fault("gpt2 task=train task.lr=2e-5", "step 1")
def no_weight_decay(model):
    set_options(weight_decay=0.0)


@fault("llama task=train", "step 2")
def second_beta_of_another_recipe(model):
    set_options(betas=(0.9, 0.95))


@fault("llama task=train", "step 1")
def learning_rate_1_percent_high(model):
    set_options(lr=1.01e-4)


@fault("llama task=train", "step 1")
def clipped_twice_as_hard(model):
    scale_gradients(model, lambda: 0.5)


@fault("llama task=train model.config.vocab_size=8000", "step 2")
def one_weight_left_behind(model):
    weight, kept, taken = model.lm_head.weight, [], steps_taken()
    before_step(lambda _: kept.append(weight[-1, -1].clone()))
    after_step(lambda _: weight[-1, -1].copy_(kept[-1]), lambda: taken() == 2)


@fault("llama task=train parallel=pp2", "layers.1")
def gradient_between_stages_scaled(model):
    on_gradient(model.model.layers[1], lambda gradient: gradient * 1.001)


@fault("llama task=train", "embed_tokens")
def one_token_never_learnt(model):
    on_gradient(model.model.embed_tokens, lambda gradient: zeroed(gradient, 0, 3))


@fault("llama task=train task.steps=1 task.seq_len=256 model.config.vocab_size=8000", "lm_head")
def one_logit_without_a_label_raised(model):
    def raised(logits):
        logits = logits.clone()
        logits[0, -1, 2] += 1
        return logits

    on_output(model.lm_head, raised)
