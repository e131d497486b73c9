"""An LSTM that predicts a number. The variants `method` and `forward` train it without `__call__`."""

import torch
import torch.nn.functional as F
from plain import STEPS, options
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 16, num_layers=2, batch_first=True)
        self.out = nn.Linear(16, 1)

    def forward(self, series):
        states, _ = self.lstm(series)
        return self.out(states[:, -1]).squeeze(1).float()

    def loss(self, series, wanted):
        states, _ = self.lstm(series)
        return F.mse_loss(self.out(states[:, -1]).squeeze(1).float(), wanted)


settings, accumulation = options(), 3
torch.manual_seed(0)
model = Forecaster().to(settings.dtype)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
for _ in range(STEPS):
    for _ in range(accumulation):
        series = torch.randn(8, 10, 3, dtype=settings.dtype)
        wanted = series[:, -3:, 0].float().sum(1)
        if settings.variant == "method":
            loss = model.loss(series, wanted)
        elif settings.variant == "forward":
            loss = F.mse_loss(model.forward(series), wanted)
        else:
            loss = F.mse_loss(model(series), wanted)
        (loss / accumulation).backward()
    optimizer.step()
    optimizer.zero_grad()
