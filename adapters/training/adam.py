"""The optimiser."""

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters


class Adam:
    """AdamW with an L2 penalty for each weight. It moves the weights into one vector.

    Our steps are so short that `torch.optim.AdamW`, which works tensor by tensor, would take a
    large part of each.
    """

    def __init__(self, weights: list[Tensor], decay: float, penalties: list[float]) -> None:
        self.weights = weights
        self.decay = decay
        self.penalty = torch.cat(
            [torch.full((w.numel(),), each) for w, each in zip(weights, penalties, strict=True)]
        )
        self.vector = parameters_to_vector(weights).detach()
        vector_to_parameters(self.vector, weights)
        self.mean = torch.zeros_like(self.vector)
        self.square = torch.zeros_like(self.vector)
        self.steps = 0
        for weight in weights:
            weight.requires_grad_()

    def step(self, gradient: Tensor, rate: float) -> None:
        """Move the weights against `gradient`, one vector in their order, which is overwritten."""
        gradient.addcmul_(self.vector, self.penalty)
        self.steps += 1
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient * gradient, 0.001)
        deviation = (self.square / (1 - 0.999**self.steps)).sqrt_().add_(1e-8)
        self.vector.mul_(1 - rate * self.decay)
        self.vector.addcdiv_(self.mean, deviation, value=-rate / (1 - 0.9**self.steps))
