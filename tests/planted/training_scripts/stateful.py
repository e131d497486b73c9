"""Modules whose forward depends on more than its inputs and weights, and a GAN, whose optimizers take turns."""

import torch
import torch.nn.functional as F
from plain import autocast, options
from torch import nn


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, 8), nn.Linear(4, 16)

    def forward(self, x):
        mean, log_scale = self.encoder(x).chunk(2, -1)
        return self.decoder(mean + log_scale.exp() * torch.randn_like(mean))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.GRUCell(16, 16), None

    def forward(self, x):
        output = self.cell(x, self.state)
        self.state = output.detach()
        return output


class Squaring(nn.Module):
    def __init__(self, square, last=None):
        super().__init__()
        self.first, self.square, self.last = nn.Linear(16, 8), square, last or nn.Linear(8, 16)

    def forward(self, x):
        return self.last(self.square(self.first(x)))


class Wrong(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * x

    @staticmethod
    def backward(_, gradient):
        return gradient


@torch.library.custom_op("scripts::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


square.register_autograd(
    lambda context, gradient: 2 * context.saved_tensors[0] * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def reconstruct(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for x in torch.randn(6, 8, 16):
        with autocast(settings.dtype):
            loss = F.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def train_a_gan():
    generator, critic = nn.Linear(4, 16), nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1))
    of_generator, of_critic = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())

    def loss(x, label):
        with autocast(settings.dtype):
            return F.binary_cross_entropy_with_logits(critic(x), torch.full((8, 1), label))

    for real in torch.randn(6, 8, 16):
        of_critic.zero_grad()
        loss(real, 1.0).backward()
        fake = generator(torch.randn(8, 4))
        loss(fake.detach(), 0.0).backward()
        of_critic.step()
        of_generator.zero_grad()
        loss(fake, 1.0).backward()
        of_generator.step()


settings = options()
torch.manual_seed(0)
if settings.variant == "gan":
    train_a_gan()
elif settings.variant == "rnn":
    reconstruct(Recurrent())
elif settings.variant == "operator":
    reconstruct(Squaring(square, nn.LazyLinear(16)))
else:
    model = VAE()
    reconstruct(model)
