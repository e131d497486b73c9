"""GRPO on a split model, which learns to write even tokens: torchrun --nproc-per-node=4 examples/grpo.py dp2_tp2

The model that generates is the one that trains, so no weights are copied. Every rank has all rows.
"""

import sys

import torch
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM

import parallelx

PROMPTS, GROUP, PROMPT_LENGTH, NEW_TOKENS, STEPS = 4, 4, 4, 8, 12


def rollouts():
    """Several completions of each prompt, each with its reward compared with the others'."""
    prompts = torch.randint(32, (PROMPTS, PROMPT_LENGTH), generator=generator).repeat_interleave(GROUP, 0)
    tokens = model.eval().generate(input_ids=prompts, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS)
    rewards = (tokens[:, PROMPT_LENGTH:] % 2 == 0).float().mean(1).view(PROMPTS, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return {"input_ids": tokens, "advantages": advantages.flatten()}, rewards.mean()


def grpo(output, batch):
    """A sum over tokens and their number, so any split gives one loss. After one update per batch, nothing clips."""
    logits, completions = output.logits[:, PROMPT_LENGTH - 1 : -1], batch["input_ids"][:, PROMPT_LENGTH:]
    losses = cross_entropy(logits.mT, completions, reduction="none")
    return (batch["advantages"][:, None] * losses).sum(), completions.numel()


torch.manual_seed(0)
generator = torch.Generator().manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
plain = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=32, eos_token_id=None))
model = parallelx.parallelize(plain, sys.argv[1], example_inputs={"input_ids": torch.randint(32, (4, 12))})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in range(STEPS):
    batch, reward = rollouts()
    model.train()
    if step == 0:
        model.verify(batch, grpo, accumulate=2).raise_unless_passed()
    model.step(batch, grpo, accumulate=2)
    model.clip_grad_norm_(1.0)
    optimizer.step()
    if model.mesh.world.rank == 0:
        print(f"step {step + 1}: reward {reward:.3f}")
