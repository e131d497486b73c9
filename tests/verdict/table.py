"""The hard cases, and the verdict that every caller must give on each.

The callers are a `task=train` job, a `task=finetune` run, `model.verify` in a script, and `parallelx check` on one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tests.verdict import faults, models

ADAMW, ADAMW_8_BIT = "torch.optim.AdamW", "bitsandbytes.optim.AdamW8bit"


@dataclass(frozen=True)
class Case:
    model: Callable
    layout: str
    fault: Callable | None = None
    # The check that fails first, and the place that it names. Without one the verdict is `pass`.
    fails: tuple[str, str] | None = None
    dtype: str = "float32"
    optimizer: str = ADAMW
    steps: int = 1
    # Only a script can choose this. A job always pads the rows that it trains on on the right.
    padding_side: str = "right"
    # The callers that by their nature do not see the stage that the case is about, and why.
    unseen_by: Mapping[str, str] = field(default_factory=dict)


_EMBEDDING = "model.embed_tokens.weight"
_NORM_0, _NORM_1 = (f"model.layers.{layer}.post_attention_layernorm.weight" for layer in (0, 1))
_NO_UPDATE = {"verify": "model.verify takes no optimizer step"}
_ONLY_ADAMW = {"train": "task=train has no optimizer but AdamW"}

CORRECT = {
    "nothing wrong": Case(models.llama, "dp2", steps=3),
    "a confident pretrained model": Case(models.distilgpt2, "tp2"),
    "padded BLOOM": Case(models.bloom, "dp2", padding_side="left"),
    "padding that overflows float64 on the right too": Case(models.windowed_mistral, "tp2"),
    "ReLUs that rounding flips": Case(models.opt_on_the_edge, "tp2"),
    "a 16-bit mixture of experts": Case(models.mixtral, "tp2", dtype="bfloat16", steps=2),
    "8-bit AdamW": Case(models.llama, "dp2", optimizer=ADAMW_8_BIT, steps=3, unseen_by=_NO_UPDATE | _ONLY_ADAMW),
}


def _planted(fault, layout, check, place, model=models.llama, **settings):
    return fault.__name__.replace("_", " "), Case(model, layout, fault, (check, place), **settings)


FAULTY = dict(
    [
        # The forward
        _planted(faults.mlp_a_thousandth_large, "tp2", "logits", "model.layers.1.mlp"),
        _planted(faults.one_position_of_one_row_lost, "dp2", "logits", "model.layers.0.self_attn"),
        _planted(faults.rows_swapped, "fsdp2", "logits", "model.layers.0.mlp"),
        _planted(faults.second_rank_off, "tp2", "logits", "model.layers.1.input_layernorm"),
        _planted(faults.nan_in_one_column, "dp2", "logits", "model.layers.1.post_attention_layernorm"),
        _planted(faults.attention_sees_the_future, "pp2", "logits", "model.layers.1.self_attn.o_proj"),
        _planted(faults.wrong_from_the_second_step, "dp2", "logits", "model.layers.1.mlp", steps=2),
        _planted(faults.mlp_large_in_16_bits, "dp2", "logits", "model.layers.1.mlp", dtype="bfloat16"),
        # What the reference could share with the ranks
        _planted(faults.token_ids_clamped_in_place, "dp2", "logits", "model.embed_tokens"),
        _planted(faults.activation_class_patched, "dp2", "logits", "model.layers.0.mlp.act_fn"),
        # Experts
        _planted(faults.token_sent_to_its_worst_experts, "dp2", "routing", "model.layers.0.mlp", models.mixtral),
        _planted(faults.dispatch_mixes_up_two_tokens, "dp2", "logits", "model.layers.0.mlp.experts", models.mixtral),
        _planted(
            faults.token_dropped_by_its_experts_in_16_bits,
            "dp2",
            "logits",
            "model.layers.1.mlp.experts",
            models.mixtral,
            dtype="bfloat16",
        ),
        # The loss
        _planted(faults.loss_has_a_constant_added, "dp2", "loss", "step 1"),
        _planted(faults.loss_a_little_off_behind_flipped_relus, "fsdp2", "loss", "step 1", models.opt_on_the_edge),
        # The backward. Its place is the first parameter that a wrong gradient reaches.
        _planted(faults.backward_a_hundredth_large, "pp2", "gradients", _NORM_1),
        _planted(faults.backward_loses_a_token_in_16_bits, "dp2", "gradients", _NORM_1, dtype="bfloat16"),
        _planted(faults.norm_weight_gets_half_its_gradient, "dp2", "gradients", _NORM_0),
        _planted(
            faults.backward_off_behind_flipped_relus,
            "dp2",
            "gradients",
            "model.decoder.layers.0.fc1.bias",
            models.opt_on_the_edge,
        ),
        # The gradients' synchronisation
        _planted(faults.tied_gradient_not_summed_over_stages, "pp2", "gradients", _EMBEDDING, models.tied_llama),
        _planted(faults.input_gradient_not_summed_over_tensor_ranks, "tp2", "gradients", "model.norm.weight"),
        # The update
        _planted(faults.adam_kernel_does_not_decay, "dp2", "weights", _EMBEDDING, unseen_by=_NO_UPDATE),
        _planted(
            faults.eight_bit_kernel_steps_too_far,
            "dp2",
            "weights",
            _EMBEDDING,
            optimizer=ADAMW_8_BIT,
            unseen_by=_NO_UPDATE | _ONLY_ADAMW,
        ),
    ]
)
TABLE = CORRECT | FAULTY
