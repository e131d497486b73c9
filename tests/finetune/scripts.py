"""What a plain peft script computes on the `tune` fixture's rows."""

import functools
import zlib

import peft
import pytest
import torch
from transformers import AutoTokenizer

from tests.finetune.samples import chatml_loss, conversations

ADAMW = functools.partial(torch.optim.AdamW, lr=3e-3)


def lora_losses(base, tokenizer_folder, steps, make_optimizer=ADAMW, **options):
    """Each step's loss. Only LoRA's A is drawn as a job draws it, and all else starts as peft has it."""
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", lora_alpha=16, **options)).eval()
    for name, weight in model.get_base_model().named_parameters():
        if ".lora_A." in name:
            generator, bound = torch.Generator().manual_seed(zlib.crc32(f"0 {name}".encode())), weight.shape[1] ** -0.5
            weight.data.uniform_(-bound, bound, generator=generator)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    tokenizer, optimizer, losses = AutoTokenizer.from_pretrained(tokenizer_folder), make_optimizer(trained), []
    for step in range(steps):
        loss = chatml_loss(model, tokenizer, conversations(10)[step % 3 * 4 :][:4])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_loads_as_trained(result, model, tokenizer):
    loss = chatml_loss(model, tokenizer, conversations(10)).item()
    assert loss == pytest.approx(result.output["eval_losses"][-1], rel=2e-5)
