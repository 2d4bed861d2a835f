"""Training and adapting networks. The same arguments always give the same bits."""

from adapters.training.adaptation import adapt
from adapters.training.learn import fine_tune, predict, train_adapter, train_base
from adapters.training.network import initial_model

__all__ = [
    "adapt",
    "fine_tune",
    "initial_model",
    "predict",
    "train_adapter",
    "train_base",
]
