"""The paper's layers, as functions of their weights.

A batch is (T, windows, D) where the paper writes one window as (D, T). With time as the leading
axis, a product along either the features or time is one plain matrix product over the whole
batch, and nothing is copied.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from adapters.spec import WIDTH, Spec


class Weight(NamedTuple):
    """A weight and, under IS2, the factors of a low-rank term that is applied beside it."""

    full: Tensor
    factors: tuple[Tensor, ...] = ()  # each (that axis, rank)

    def merged(self, *, keep_diagonal: bool = False) -> "Weight":
        """Eq. 15 with Eqs. 11-13, or Eq. 22 with Eq. 24: IS1."""
        if not self.factors:
            return self
        if len(self.factors) == 3:
            return Weight(self.full + torch.einsum("nk,dk,tk->ndt", *self.factors))
        left, right = self.factors
        if keep_diagonal:
            return Weight(torch.addcmul(self.full, left @ right.T, _off_diagonal(len(left))))
        return Weight(torch.addmm(self.full, left, right.T))


def apply_layer(spec: Spec, index: int, weights: Mapping[str, Weight], x: Tensor) -> Tensor:
    """A layer before its activation. The first adds what it reads from any context."""
    if index or not spec.has_context:
        return _layer(spec, index, weights, x)
    y = _layer(spec, 0, weights, x[..., :WIDTH])
    context = _along_features(x[-1, :, WIDTH:], weights["0.context"])
    return y + context.view(len(context), len(y), y.shape[2]).transpose(0, 1)


def _layer(spec: Spec, index: int, weights: Mapping[str, Weight], x: Tensor) -> Tensor:
    kind = spec.layers[index].kind
    if kind == "conv":
        y = convolution(x, weights[f"{index}.filters"])
    elif kind == "bl":
        y = bilinear(x, weights[f"{index}.w1"], weights[f"{index}.w2"])
    else:
        w1, w, w2, lam = (weights[f"{index}.{name}"] for name in ("w1", "w", "w2", "lam"))
        y = attended(x, w1, w, w2, lam.full)
    return y + weights[f"{index}.bias"].full.T.contiguous().unsqueeze(1)


def bilinear(x: Tensor, w1: Weight, w2: Weight) -> Tensor:
    """Eqs. 1 and 5 with λ = 0: W1 X W2, multiplied in the cheaper order."""
    features_out, features = w1.full.shape
    steps, steps_out = w2.full.shape
    time_first = features * steps_out * (steps + features_out)
    features_first = features_out * steps * (features + steps_out)
    if time_first <= features_first:
        return _along_features(_along_time(x, w2), w1)
    return _along_time(_along_features(x, w1), w2)


def attended(x: Tensor, w1: Weight, w: Weight, w2: Weight, lam: Tensor) -> Tensor:
    """Eqs. 1-5, or Eqs. 6-10 with an adapter."""
    x_bar = _along_features(x, w1)
    e = _along_time(x_bar, w)
    if w.factors:  # the diagonal of W stays 1/T
        e = e - x_bar * (w.factors[0] * w.factors[1]).sum(1)[:, None, None]
    a = e.softmax(0)
    x_tilde = torch.lerp(x_bar, x_bar * a, lam)
    return _along_time(x_tilde, w2)


def convolution(x: Tensor, filters: Weight) -> Tensor:
    """Eqs. 22-24, without padding. The filters are (N, D, t)."""
    length = filters.full.shape[2]
    steps = len(x) - length + 1
    y = torch.cat([x[lag : lag + steps] for lag in range(length)], 2) @ filters.full.mT.flatten(1).T
    if not filters.factors:
        return y
    w1, w2, w3 = filters.factors
    return y + ((x @ w2).unfold(0, length, 1) * w3.T).sum(3) @ w1.T


@cache
def _off_diagonal(size: int) -> Tensor:
    return 1 - torch.eye(size)


def _along_features(x: Tensor, w1: Weight) -> Tensor:
    """W1 X, or Eq. 19."""
    y = x @ w1.full.T
    return y + (x @ w1.factors[1]) @ w1.factors[0].T if w1.factors else y


def _along_time(x: Tensor, w: Weight) -> Tensor:
    """X W, or Eqs. 20 and 21."""
    rows = x.flatten(1)
    y = w.full.T @ rows
    if w.factors:
        y = y + w.factors[1] @ (w.factors[0].T @ rows)
    return y.view(len(y), *x.shape[1:])
