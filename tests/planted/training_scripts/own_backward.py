"""A classifier with a hand-written backward: a `straight-through` estimator, a gradient `reversal`, or its `loss`."""

import torch
import torch.nn.functional as F
from plain import STEPS, autocast, options
from torch import nn


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, classes):
        ctx.save_for_backward(logits, classes)
        return (logits.logsumexp(1) - logits.gather(1, classes[:, None]).squeeze(1)).mean()

    @staticmethod
    def backward(ctx, gradient):
        logits, classes = ctx.saved_tensors
        slope = logits.softmax(1) - F.one_hot(classes, logits.size(1))
        return gradient * slope / len(classes), None


class Net(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant = variant
        self.encoder = nn.Sequential(nn.Linear(20, 32), nn.Tanh())
        self.classifier = nn.Linear(32, 5)
        self.discriminator = nn.Linear(32, 2) if variant == "reversal" else None

    def forward(self, x):
        x = self.encoder(x)
        if self.variant == "straight-through":
            x = Round.apply(4 * x) / 4
        domain_logits = self.discriminator(Reverse.apply(x, 0.5)) if self.discriminator else None
        return self.classifier(x), domain_logits


settings = options()
torch.manual_seed(0)
model = Net(settings.variant)
criterion = CrossEntropy.apply if settings.variant == "loss" else F.cross_entropy
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(STEPS):
    domains = torch.randint(2, (16,))
    features = torch.randn(16, 20) + domains[:, None]
    with autocast(settings.dtype):
        logits, domain_logits = model(features)
    loss = criterion(logits.float(), features[:, :5].argmax(1))
    if domain_logits is not None:
        loss = loss + F.cross_entropy(domain_logits.float(), domains)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
