"""Random scripts find only right results and refusals. Hypothesis draws each from a fixed seed."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import parallelx
from parallelx.errors import OutOfStep, UserError
from tests.parallelize import losses
from tests.parallelize.scripts import (
    assert_same,
    assert_same_step,
    collate,
    may_run_whole,
    rows,
    run_on_ranks,
    small,
    split,
)

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": NO_DROPOUT,
    "qwen3": {"num_key_value_heads": 1, "head_dim": 8},
    "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.1},
}
LOSSES = [None, "label_smoothing", "own_loss_by_count", "dpo", "contrastive", "own_loss_squared"]

layouts = st.builds(
    lambda axes, zero, schedule, microbatches: parallelx.Layout(
        **dict.fromkeys(axes, 2), zero=zero, schedule=schedule, microbatches=microbatches
    ),
    st.sets(st.sampled_from(["data", "tensor", "pipeline"]), min_size=1, max_size=2),
    st.sampled_from([0, 2, 3]),
    st.sampled_from(["1f1b", "gpipe", "interleaved", "zbv"]),
    st.none() | st.integers(1, 3),
)
calls = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["step", "step", "step", "forward", "generate", "freeze", "mode", "checkpoint"]),
        # Each data rank's rows and length.
        "shapes": st.lists(st.tuples(st.integers(0, 3), st.integers(4, 9)), min_size=2, max_size=2),
        "seed": st.integers(0, 99),
        "loss": st.sampled_from(LOSSES),
        "accumulate": st.integers(1, 3),
        "options": st.sets(st.sampled_from(["output_hidden_states", "output_router_logits", "num_items_in_batch"])),
        "generating": st.sampled_from([{}, {"do_sample": True}, {"num_beams": 2}, {"repetition_penalty": 1.5}]),
        "frozen": st.sampled_from(["nothing", "mlp", ".0.", "embed", "wte", "weight"]),
    }
)
scripts = st.fixed_dictionaries(
    {
        "model": st.sampled_from(list(MODELS)),
        "layout": layouts,
        "batches": st.sampled_from(["global", "local"]),
        "recomputes": st.booleans(),
        "calls": st.lists(calls, min_size=5, max_size=8),
    }
)


def run_script(script):
    plain = small(script["model"], **MODELS[script["model"]], num_hidden_layers=4)
    model = split(plain, script["layout"], batches=script["batches"], activation_checkpointing=script["recomputes"])
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.5) for each in (model, plain)]
    for call in script["calls"]:
        try:
            with may_run_whole():
                make_call(model, plain, optimizers, call, script)
        except UserError as error:
            # These scripts are sound, and all that they may be refused is a batch without labels.
            assert not isinstance(error, OutOfStep) and "no labels" in str(error), error


def make_call(model, plain, optimizers, call, script):
    shapes = [list(shape) for shape in call["shapes"]]
    # The losses of pairs need an even number of rows.
    shapes[1][0] += sum(count for count, _ in shapes) % 2 or 2 * (shapes[0][0] + shapes[1][0] == 0)
    parts = [rows(*shape, seed=call["seed"] + rank) for rank, shape in enumerate(shapes)]
    whole = collate([part for part in parts if len(part["input_ids"])])
    own = parts[model.data_rank] if script["batches"] == "local" and model.data_size > 1 else whole
    options = {name: 40 if name == "num_items_in_batch" else True for name in call["options"]}
    if script["model"] != "mixtral" or call["loss"] == "own_loss_by_count":
        options.pop("output_router_logits", None)
    if call["loss"] == "own_loss_by_count":
        options.pop("num_items_in_batch", None)

    if call["kind"] == "step":
        loss_fn = call["loss"] and getattr(losses, call["loss"])
        assert_same_step(model, plain, whole | options, loss_fn, own=own | options, accumulate=call["accumulate"])
        assert_same(model.clip_grad_norm_(1.0).float(), torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0))
        for optimizer in optimizers:
            optimizer.step()
        # Otherwise rounding would build up from step to step.
        for name, value in model.whole_parameters():
            assert_same(value, plain.get_parameter(name), name, 1e-5)
            plain.get_parameter(name).data.copy_(value)
    elif call["kind"] == "forward":
        output, expected = model(**own, **options, gather=True), plain(**whole, **options)
        assert_same(output.loss, expected.loss, "loss", 3e-6)
        assert_same(output.logits, expected.logits)
    elif call["kind"] == "generate":
        prompts = rows(3, 5, call["seed"])["input_ids"]
        found = []
        for each in (model, plain):
            torch.manual_seed(call["seed"])
            is_shared = each is model and script["batches"] == "local" and model.data_size > 1
            given_rows = prompts.split(2)[model.data_rank] if is_shared else prompts
            gather = {"gather": True} if each is model else {}
            found.append(each.generate(given_rows, max_new_tokens=4, **call["generating"], **gather))
        assert_same(*found)
    elif call["kind"] == "freeze":
        for each in (model.module, plain):
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(call["frozen"] not in name or ".3." in name)
    elif call["kind"] == "mode":
        for each in (model, plain):
            each.train(not each.training)
    else:
        parallelx.save_checkpoint(model, "out", optimizers[0])
        optimizers[0] = torch.optim.SGD(model.parameters(), lr=9.0)
        parallelx.load_checkpoint(model, "out", optimizers[0])


@pytest.mark.slow
@pytest.mark.sample("0-4")
@pytest.mark.parametrize(("start", "count"), [(0, 4), (1, 25)])
def test_random_scripts(tmp_path_factory, start, count):
    """For a longer search, set PARALLELX_TEST_SEED to other seeds."""

    @seed(start + int(os.environ.get("PARALLELX_TEST_SEED", 0)))
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(scripts)
    def check(script):
        run_on_ranks(
            __name__, "run_script", script["layout"].world_size, tmp_path_factory.mktemp("script"), script=script
        )

    check()
