"""What the scripts that need nothing but torch share: their options, a small language model and its rows."""

import argparse
import os

import torch
from torch import nn

VOCABULARY, STEPS = 67, 6


def options():
    parser = argparse.ArgumentParser()
    parser.add_argument("variant", nargs="?")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    return parser.parse_args()


def rank_and_ranks():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def autocast(dtype):
    return torch.autocast("cpu", dtype, enabled=dtype != torch.float32)


class LanguageModel(nn.Module):
    """Predicts each token from the mean of those before it."""

    def __init__(self, width=32):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        context = x.cumsum(1) / torch.arange(1, tokens.size(1) + 1)[:, None]
        return self.head(self.norm(x + self.mlp(context)))


def padded_rows(count, shortest=4, longest=24):
    """Inputs, padded with 0, and the token after each, padded with -100."""
    tokens = torch.randint(1, VOCABULARY, (count, longest + 1))
    is_padding = torch.arange(longest) >= torch.randint(shortest, longest + 1, (count, 1))
    return tokens[:, :-1].masked_fill(is_padding, 0), tokens[:, 1:].masked_fill(is_padding, -100)
