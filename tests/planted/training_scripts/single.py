"""One process with frozen embeddings, SGD and accumulation. In 16 bits, the weights are 16-bit too."""

import torch
from common import loader, options, small_model, steps_of, targets

model = small_model("gpt2").to(options().dtype).train()
model.transformer.wpe.requires_grad_(False)
trained = [each for each in model.parameters() if each.requires_grad]
optimizer = torch.optim.SGD(trained, lr=0.1, momentum=0.9, weight_decay=0.01)
for micro_batches in steps_of(loader(), 3):
    total = sum(map(targets, micro_batches))
    for batch in micro_batches:
        loss = model(**batch).loss * targets(batch) / total
        loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("trained")
