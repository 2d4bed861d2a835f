"""The paper's layers written plainly in PyTorch, on batches of (windows, D, T)."""

import torch
from torch import nn

from adapters.spec import WIDTH, WINDOW


class Matrix(nn.Module):
    """A weight matrix, which `adapt` freezes and gives a low-rank term (IS1)."""

    def __init__(self, start):
        super().__init__()
        self.weight = nn.Parameter(start)
        self.left = None
        self.right = None

    def adapt(self, rank):
        rows, columns = self.weight.shape
        rank = min(rank, rows, columns)
        self.left = nn.Parameter(torch.zeros(rows, rank))
        self.right = nn.Parameter(torch.randn(rank, columns) / columns**0.5)

    def forward(self):
        return self.weight if self.left is None else self.weight + self.left @ self.right


class Bilinear(nn.Module):
    """Eqs. 1-5."""

    def __init__(self, features, steps, layer):
        super().__init__()
        self.w1 = Matrix(torch.randn(layer.features, features) / features**0.5)
        self.w2 = Matrix(torch.randn(steps, layer.steps) / steps**0.5)
        self.bias = nn.Parameter(torch.zeros(layer.features, layer.steps))
        self.attends = layer.kind == "tabl"
        if self.attends:
            self.w = Matrix(torch.full((steps, steps), 1 / steps))
            self.lam = nn.Parameter(torch.tensor(0.5))
            self.register_buffer("eye", torch.eye(steps))

    def forward(self, x):
        x = self.w1() @ x
        if self.attends:
            w = self.w() * (1 - self.eye) + self.eye / len(self.eye)
            lam = self.lam.clamp(0, 1)
            x = lam * x * torch.softmax(x @ w, -1) + (1 - lam) * x
        return x @ self.w2() + self.bias


def network(layers):
    modules = []
    shape = (WIDTH, WINDOW)
    for layer in layers:
        modules += [Bilinear(*shape, layer), nn.ReLU()]
        shape = (layer.features, layer.steps)
    return nn.Sequential(*modules[:-1], nn.Flatten())


def with_adapter(plain, rank):
    """Freeze a network but for its biases, and give each matrix a low-rank term, as we do."""
    for name, weight in plain.named_parameters():
        weight.requires_grad_(name.endswith("bias"))
    for module in plain.modules():
        if isinstance(module, Matrix):
            module.adapt(rank)
    return plain
