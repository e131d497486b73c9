"""`nn.Transformer` on padded pairs of texts, with the positions along the first dim."""

import torch
import torch.nn.functional as F
from plain import autocast, options
from torch import nn

PAD, WORDS, WIDTH = 0, 50, 16


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 32, activation="gelu")

    def forward(self, source, written):
        mask = nn.Transformer.generate_square_subsequent_mask(len(written))
        return self.head(self.transformer(self.words(source), self.words(written), tgt_mask=mask))


def texts(length):
    return torch.randint(1, WORDS, (length, 4)) * (torch.arange(length)[:, None] < torch.randint(5, length, (4,)))


torch.manual_seed(0)
model, dtype = Translator(), options().dtype
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(6):
    source, target = texts(12), texts(16)
    written, wanted = target[:-1], target[1:]
    with autocast(dtype):
        loss = F.cross_entropy(model(source, written).flatten(0, 1), wanted.flatten(), ignore_index=PAD)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
