"""Everything that needs torch. The same arguments always give the same bits."""

from adapters.training.adaptation import adapt
from adapters.training.learn import fine_tune, predict, train_adapter, train_base
from adapters.training.network import initial_model, probabilities, torch_forward

__all__ = [
    "adapt",
    "fine_tune",
    "initial_model",
    "predict",
    "probabilities",
    "torch_forward",
    "train_adapter",
    "train_base",
]
