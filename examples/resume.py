"""A loop whose resume forgets the optimizer's state. It knows nothing of parallelx.

--save-after N saves after N steps and stops, and --resume continues from there.
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

CHECKPOINT = "outputs/resume.pt"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save-after", type=int)
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

torch.manual_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batches, steps_done = torch.randint(256, (100, 4, 32)), 0
if options.resume:
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    steps_done = saved["steps"]

for step, tokens in enumerate(batches[steps_done:], steps_done + 1):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == options.save_after:
        torch.save({"model": model.state_dict(), "steps": step}, CHECKPOINT)
        break
