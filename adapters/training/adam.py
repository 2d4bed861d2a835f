"""The optimiser."""

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters


class Adam:
    """AdamW, and an L2 penalty for each weight. It moves the weights into one vector.

    The steps are so short that the bookkeeping of `torch.optim.AdamW`, tensor by tensor, would be a large part of each.
    """

    def __init__(self, weights: list[Tensor], decay: float, penalties: list[float]) -> None:
        self.weights, self.decay = weights, decay
        self.penalty = torch.cat(
            [torch.full((w.numel(),), each) for w, each in zip(weights, penalties, strict=True)]
        )
        self.vector = parameters_to_vector(weights).detach()
        vector_to_parameters(self.vector, weights)
        self.mean, self.square, self.steps = (
            torch.zeros_like(self.vector),
            torch.zeros_like(self.vector),
            0,
        )
        for weight in weights:
            weight.requires_grad_()

    def step(self, loss: Tensor, rate: float) -> None:
        gradient = torch.cat([part.reshape(-1) for part in torch.autograd.grad(loss, self.weights)])
        gradient.addcmul_(self.vector, self.penalty)
        self.steps += 1
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient * gradient, 0.001)
        deviation = (self.square / (1 - 0.999**self.steps)).sqrt_().add_(1e-8)
        self.vector.mul_(1 - rate * self.decay).addcdiv_(
            self.mean, deviation, value=-rate / (1 - 0.9**self.steps)
        )
