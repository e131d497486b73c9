"""Uses all that docs/python.md offered at commit 1d17b4a, on two ranks. Do not bring it up to date."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import parallelx
from parallelx.models.twin import shrink

tokens = torch.randint(101, (4, 8), generator=torch.Generator().manual_seed(0))
batch = {"input_ids": tokens, "labels": tokens}
for layout in ("pp2", parallelx.Layout(data=2, zero=3), {"tensor": 2}):
    original = GPT2LMHeadModel(shrink(GPT2Config()))
    model = parallelx.parallelize(
        model=original, layout=layout, example_inputs=batch, device="cpu", activation_checkpointing=True
    )
    assert model.module is original
    optimizer = torch.optim.AdamW(model.parameters())
    loss = model.step(batch=batch, accumulate=2, autocast=torch.bfloat16, loss_scale=4.0)
    assert loss.isfinite() and model.clip_grad_norm_(max_norm=1.0, loss_scale=4.0) > 0
    assert dict(model.whole_gradients()).keys() == dict(model.whole_parameters()).keys()
    optimizer.step()
    model.eval()
    output = model(**batch)
    assert (output is None) == (layout == "pp2" and model.mesh.world.rank == 0)
    logits = model(**batch, gather=True).logits
    if layout == {"tensor": 2}:
        logits.sum().backward()
    else:
        assert logits.numpy().shape == (4, 8, 101)
    assert model.generate(input_ids=tokens, min_new_tokens=2, max_new_tokens=2).shape == (4, 10)
    model.save_pretrained(folder="export")
    parallelx.save_checkpoint(model=model, folder="checkpoint", optimizer=optimizer, extra={"epoch": 1})
    assert parallelx.load_checkpoint(model=model, folder="checkpoint", optimizer=optimizer) == {"epoch": 1}
    print("still works", flush=True)
