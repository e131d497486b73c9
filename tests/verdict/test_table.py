"""Every caller gives each case of the table the verdict, and the place, that the table states."""

import functools
import importlib.util

import pytest
import torch

import parallelx
from tests.parallelize.scripts import run_on_ranks
from tests.planted.scripts import Script, check
from tests.verdict import faults, models, script
from tests.verdict.table import ADAMW, ADAMW_8_BIT, FAULTY, TABLE

# These go through all callers in the `slow` tier.
SAMPLE = (
    "padded BLOOM",
    "ReLUs that rounding flips",
    "token ids clamped in place",
    "activation class patched",
    "token sent to its worst experts",
    "tied gradient not summed over stages",
)


def _job(task, name, model, folder, *more):
    case = TABLE[name]
    overrides = [
        *(f"task={task}", f"model={model}", f"parallel={case.layout}", f"dtype={case.dtype}"),
        *("data=text", f"data.path={model}/rows.txt", "data.shuffle=false", "task.seq_len=64"),
        *(f"task.batch_size={len(models.batch_of(model)['input_ids'])}", f"task.steps={case.steps}"),
        *(f"task.lr={script.LEARNING_RATE}", f"task.weight_decay={script.WEIGHT_DECAY}"),
        *("wandb.mode=disabled", "measure.repeats=0", f"hydra.run.dir='{folder}'", *more),
    ]
    if case.optimizer != ADAMW:
        overrides.append(f"optimizer._target_={case.optimizer}")
    if case.fault:
        overrides.append(f"patch={faults.__name__}.{case.fault.__name__}")
    return parallelx.run(overrides)


def _verify(name, model, folder):
    arguments = {"case_name": name, "model_folder": model, "verifies": True}
    first, second = run_on_ranks(script.__name__, "train_parallelized", 2, folder, **arguments)
    assert (first.verdict, first.reason) == (second.verdict, second.reason)
    return first


def _check(name, model, folder):
    command = [*Script("").launch(), script.__file__, name, str(model)]
    return check(command, folder, f"--steps={TABLE[name].steps}")


CALLERS = {
    "train": functools.partial(_job, "train"),
    "finetune": functools.partial(_job, "finetune"),
    "verify": _verify,
    "check": _check,
}


def _kind_of(comparison):
    """`parallelx check` calls the logits `outputs`, and a job adds the dtype of its second run to a check's name."""
    name = comparison.name.partition(" (")[0]
    return "logits" if name == "outputs" else name


def _cells():
    for name, case in TABLE.items():
        tier = pytest.mark.slow if name in SAMPLE else pytest.mark.breadth
        for caller in CALLERS:
            if caller not in case.unseen_by:
                yield pytest.param(name, caller, marks=tier, id=f"{name}-{caller}".replace(" ", "_"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of one of the table's models."""

    @functools.cache
    def save(model):
        folder = tmp_path_factory.mktemp(model.__name__)
        model(folder)
        return folder

    return save


@pytest.fixture
def bitsandbytes(monkeypatch):
    """On import, bitsandbytes asks the hub for a kernel."""
    if not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize(("name", "caller"), list(_cells()))
def test_each_caller_gives_the_tables_verdict(name, caller, saved, tmp_path, request):
    case = TABLE[name]
    if case.optimizer == ADAMW_8_BIT:
        request.getfixturevalue("bitsandbytes")
    result = CALLERS[caller](name, saved(case.model), tmp_path)
    failed = [(_kind_of(each), each.where) for each in result.checks if not each.passed]
    story = f"{result.reason}\n{failed}\n{result.traceback or ''}"
    if case.fails:
        assert (result.verdict, failed[:1]) == ("fail", [case.fails]), story
        assert case.fails[1] in result.reason
    else:
        assert result.verdict == "pass", story


def test_all_four_callers_see_at_least_twelve_faults():
    assert sum(not case.unseen_by for case in FAULTY.values()) >= 12
    assert set(SAMPLE) <= TABLE.keys()


# A correct case proves something only while it is hard. Plain torch shows that each is.


@pytest.mark.parametrize("name", ["padded BLOOM", "padding that overflows float64 on the right too"])
def test_the_padded_models_overflow_in_float64_alone(name, saved):
    folder = saved(TABLE[name].model)
    batch = models.batch_of(folder, TABLE[name].padding_side)
    assert models.load(folder)(**batch).loss.isfinite()
    assert models.load(folder, torch.float64)(**batch).loss.isnan()


def test_rounding_flips_relus_and_so_changes_a_gradient_by_far_more_than_rounding(saved):
    folder = saved(models.opt_on_the_edge)

    def run(dtype):
        model, signs = models.load(folder, dtype), []
        layer = model.model.decoder.layers[1].fc1
        layer.register_forward_hook(lambda _, __, output: signs.append(output > 0))
        model(**models.batch_of(folder)).loss.backward()
        return signs[0], layer.weight.grad

    (signs, gradient), (true_signs, true_gradient) = run(torch.float32), run(torch.float64)
    assert (signs != true_signs).any()
    assert (gradient - true_gradient).norm() > 1e-3 * true_gradient.norm()


def test_16_bits_send_tokens_to_other_experts(saved):
    folder, choices = saved(models.mixtral), []
    model, batch = models.load(folder), models.batch_of(folder)
    model.model.layers[0].mlp.gate.register_forward_hook(lambda _, __, output: choices.append(output[2].sort().values))
    for is_16_bit in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_16_bit):
            model(**batch)
    assert (choices[0] != choices[1])[batch["attention_mask"].flatten() == 1].any()


@pytest.mark.breadth
def test_the_8_bit_optimizer_keeps_its_state_in_8_bits(saved, bitsandbytes):
    folder = saved(models.llama)
    model = models.load(folder)
    optimizer = script.optimizer_of(TABLE["8-bit AdamW"], model)
    model(**models.batch_of(folder)).loss.backward()
    optimizer.step()
    assert all(optimizer.state[each]["state1"].dtype == torch.uint8 for each in model.parameters() if each.ndim == 2)


@pytest.mark.breadth
def test_torchs_float32_loss_is_far_from_exact_on_the_confident_model(saved):
    folder = saved(models.distilgpt2)
    batch = models.batch_of(folder)
    with torch.no_grad():
        logits = models.load(folder)(**batch).logits[:, :-1]

    def gradient(dtype):
        own = logits.flatten(0, 1).to(dtype).requires_grad_()
        return torch.autograd.grad(torch.nn.functional.cross_entropy(own, batch["labels"][:, 1:].flatten()), own)[0]

    actual, exact = gradient(torch.float32), gradient(torch.float64)
    assert (actual - exact).norm() > 100 * torch.finfo(torch.float32).eps * exact.norm()
