"""A step may call the model and the loss several times. What a call changes does not reach the next."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import parallelx
from tests.parallelize.scripts import assert_same, assert_same_gradients, on_ranks, rows, small, split
from tests.verdict.optimizers import OwnCount


def assert_same_on_copies(model, plain, batch, loss_fn, **options):
    own = copy.deepcopy(batch)
    plain.zero_grad()
    loss = loss_fn(plain(**own), own)
    loss = loss[0] / loss[1] if isinstance(loss, tuple) else loss
    loss.backward()
    assert_same(model.step(copy.deepcopy(batch), loss_fn, **options), loss, "loss", 3e-6)
    assert_same_gradients(model, plain)


def hiding_the_prompt(output, batch):
    mask, labels = batch["attention_mask"], batch["labels"]
    mask[:, :4] = 0
    labels[:, :-1] = labels[:, 1:].clone()
    return (F.cross_entropy(output.logits.mT, labels, reduction="none") * mask).sum(), mask.sum()


@on_ranks("dp2", "pp2", "tp2")
def test_a_loss_may_write_into_its_batch(layout):
    plain, batch = small(), rows() | {"attention_mask": torch.ones(4, 10, dtype=torch.long)}
    model = split(plain, layout, batch)
    assert_same_on_copies(model, plain, batch, hiding_the_prompt, accumulate=2)
    assert_same_on_copies(model, plain, batch, lambda *given: torch.div(*hiding_the_prompt(*given)), accumulate=2)


@on_ranks("dp2", "pp2")
def test_a_model_may_write_into_its_inputs(layout):
    """CTRL scales `inputs_embeds` in place."""
    plain = small("ctrl", dff=48).eval()
    batch = {"inputs_embeds": 0.1 * torch.randn(4, 10, 32), "labels": rows()["labels"]}
    model = split(plain, layout, copy.deepcopy(batch))
    assert_same_on_copies(model, plain, batch, lambda output, _: output.logits.square().mean())


@pytest.mark.slow
@on_ranks("dp2", "pp2", "fsdp2")
def test_a_loss_may_switch_adapters_by_hand(layout):
    import peft

    plain = peft.get_peft_model(small(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    plain.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model = split(plain, layout)

    def distance_from_the_other(own, output, batch):
        with torch.no_grad():
            own.set_adapter("other")
            other = own(input_ids=batch["input_ids"]).logits
            own.set_adapter("default")
        return (output.logits - other).square().sum(), other.numel()

    loss = torch.div(*distance_from_the_other(plain, plain(**rows()), rows()))
    loss.backward()
    assert_same(model.step(rows(), lambda *given: distance_from_the_other(model, *given)), loss)
    assert_same_gradients(model, plain)


class LargeActivation(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 1.02 if func is F.silu else result


class LargeKernel(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 1.02 if func is torch.ops.aten.silu_backward.default else result


@on_ranks("dp2")
def test_what_changes_torch_after_the_split_does_not_reach_the_reference(layout):
    model = split(small(), layout)
    rounding = torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.detach().bfloat16().to(saved.dtype) if saved.is_floating_point() else saved, torch.clone
    )
    for change in (LargeActivation(), LargeKernel(), rounding):
        with change:
            assert model.verify(rows()).verdict == "fail", change
    library = torch.library.Library("aten", "IMPL")
    library.impl("silu_backward", lambda gradient, _: gradient / 2, "CPU")
    result = model.verify(rows())
    assert result.verdict == "error" and "silu_backward" in result.reason


@on_ranks("dp2")
def test_a_cross_entropy_from_before_the_split_is_a_part_of_the_model(layout):
    own = F.cross_entropy
    F.cross_entropy = lambda *args, **options: own(*args, **options | {"label_smoothing": 0.1})
    result = split(small(), layout).verify(rows()).raise_unless_passed()
    assert result.coverage.smallest_fault["gradients"] < 1e-4


@on_ranks("tp2")
def test_a_checkpoint_keeps_what_an_optimizer_adds_to_its_state_dict(layout):
    model = split(small(), layout)
    first, second = (OwnCount(model.parameters(), lr=0.1) for _ in range(2))
    model.step(rows())
    first.step()
    parallelx.save_checkpoint(model, "out", first)
    parallelx.load_checkpoint(model, "out", second)
    assert second.count == 1
