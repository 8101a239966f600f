"""Encoders such as users write."""

import torch
from torch import nn


def plain(name, shape, width):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(width - 1), nn.Tanh())


moved = plain


def wider(name, shape, width):
    return plain(name, shape, 2 * width)


class Waves(nn.Module):
    """It has no ONNX form, and every kind of state that is allowed."""

    def __init__(self, name, shape, width):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(shape[0], 6))
        self.register_buffer("order", torch.arange(6).flip(0))
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.norm = nn.BatchNorm1d(6).eval()
        self.unused = nn.Linear(2, 2)
        self.trained = nn.Linear(6, width)

    def forward(self, values):
        waves = (values @ self.frequencies).sin()[:, self.order]
        return self.trained(self.norm(self.frozen(waves)))


def using(monkeypatch, make):
    """The import path of a function that a test has just made."""
    monkeypatch.setitem(globals(), "borrowed", make)
    return f"{__name__}:borrowed"
