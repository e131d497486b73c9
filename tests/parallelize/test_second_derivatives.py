"""A user's own calls of `autograd.grad` leave a step's gradients as they are on one device."""

import copy
import sys

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import parallelx
from tests.helpers import torchrun


def penalized(layer, kept, *, is_trained):
    """A loss with the squared gradient of a layer's output, which is either trained on or only looked at."""
    layer.register_forward_hook(lambda _layer, _inputs, output: kept.append(output))

    def loss_fn(output, _batch):
        total = output.logits.square().sum()
        if total.requires_grad:
            (gradient,) = torch.autograd.grad(total, kept[-1], retain_graph=True, create_graph=is_trained)
            total = total + gradient.square().sum() * is_trained
        return total, len(output.logits)

    return loss_fn


def compare(layout, *, is_trained, autocast=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=600, attn_implementation="eager", **sizes))
    batch = {"input_ids": torch.randint(600, (2, 8))}
    model = parallelx.parallelize(copy.deepcopy(plain), layout, batch, device="cpu")
    ours, theirs = (
        penalized(each.model.layers[-1].input_layernorm, [], is_trained=is_trained) for each in (model.module, plain)
    )
    if is_trained:
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            total, _ = ours(model(**batch), batch)
        (total / 2).backward()
    else:
        model.step(batch, ours)
    with torch.autocast("cpu", autocast, enabled=bool(autocast)):
        total, _ = theirs(plain(**batch), batch)
    (total / 2).backward()
    for name, gradient in model.whole_gradients():
        expected = plain.get_parameter(name).grad
        assert (gradient - expected).norm() < (5e-2 if autocast else 1e-4) * expected.norm(), (layout, name)


@pytest.mark.breadth
def test_a_loss_may_differentiate_the_model_itself(tmp_path):
    assert "compared" in torchrun(2, __file__, tmp_path, cold=True)


if __name__ == "__main__":
    for layout in ("tp2", "pp2"):
        compare(layout, is_trained=False)
    compare("tp2", is_trained=True)
    compare("tp2", is_trained=True, autocast=torch.bfloat16)
    print("compared", file=sys.stderr)
