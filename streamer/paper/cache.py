"""Models and their scores, each made once and kept in a folder.

A file is named after the data, the release and all of its `Training`, and is written whole or not
at all. So a killed run loses at most one training, and a run with other data or settings reuses
nothing that is not its own.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from adapters import scores
from adapters.errors import ModelError
from adapters.history import History
from adapters.labels import labels_of
from adapters.model import Model, merge
from adapters.training import fine_tune, predict, train_adapter, train_base
from adapters.training.descent import VALIDATION
from replay.files.formats.fi2010 import SYMBOLS
from streamer import logs
from streamer.paper.dataset import Dataset, written
from streamer.paper.plan import Training
from streamer.store.blobs import Folder

Kept = TypeVar("Kept")
Confusion = list[list[int]]  # [truth][call]


class Evaluation(msgspec.Struct, frozen=True):
    """How one model scored, by stock."""

    training: Training
    parameters: int  # to store; of an adapter, only its own
    validation: dict[str, Confusion]  # on the last tenth of its days, which it does not learn from
    test: dict[str, Confusion]


class TrainingCache:
    """Trains and scores a model when it is first asked for, and reads it back afterwards."""

    def __init__(self, dataset: Dataset, folder: Path) -> None:
        self.dataset = dataset
        self._folder = folder
        self._stamp = f"{version('lob-streamer')} {dataset.digest}".encode()
        # The tables ask for the same models again and again.
        self.evaluation = cache(self._evaluation)
        self.test_calls = cache(self._test_calls)

    def complete(self, trainings: list[Training]) -> None:
        """Make the models that the folder lacks, showing progress."""
        lacking = [each for each in trainings if not self._evaluation_path(each).exists()]
        done = len(trainings) - len(lacking)
        logs.say(
            f"{done:,} of {len(trainings):,} trainings are done; "
            "if this is stopped, the same command goes on"
        )
        with logs.progress("training") as progress:
            for number, training in enumerate(lacking, done + 1):
                progress(number - 1, len(trainings))
                logs.say(f"training {number:,} of {len(trainings):,}: {_described(training)}")
                self.evaluation(training)

    def _evaluation(self, training: Training) -> Evaluation:
        return _kept(
            self._evaluation_path(training),
            lambda: msgspec.json.encode(self._score(training)),
            msgspec.json.Decoder(Evaluation).decode,
        )

    def _test_calls(self, training: Training, stock: str) -> NDArray[np.int8]:
        return _calls(self._merged(training), self.dataset.test(stock))

    def _model(self, training: Training) -> Model:
        path = self._folder / "models" / f"{self._name(training)}.safetensors"
        return _kept(path, lambda: self._train(training).to_bytes(), Model.from_bytes)

    def _merged(self, training: Training) -> Model:
        model = self._model(training)
        if training.base and training.kind == "adapter":
            return merge(self._model(training.base), model)
        return model

    def _train(self, training: Training) -> Model:
        histories = [self.dataset.of(stock, training.days) for stock in training.stocks]
        if training.recipe.schedule != "plateau":  # which holds out the validation events itself
            histories = [history[: _validation_start(history)] for history in histories]
        if training.base is None:
            return train_base(histories, training.spec, training.recipe, training.seed)
        learn = train_adapter if training.kind == "adapter" else fine_tune
        return learn(self._model(training.base), histories, training.recipe, training.seed)

    def _score(self, training: Training) -> Evaluation:
        model = self._merged(training)
        validation = {}
        test = {}
        for stock in training.stocks if training.base else SYMBOLS:
            history = self.dataset.of(stock, training.days)
            validation[stock] = _confusion(model, history[_validation_start(history) :])
            test[stock] = _confusion(model, self.dataset.test(stock))
        weights = self._model(training).weights
        parameters = sum(weight.size for name, weight in weights.items() if name[0].isdigit())
        return Evaluation(training, parameters, validation, test)

    def _evaluation_path(self, training: Training) -> Path:
        return self._folder / "scores" / f"{self._name(training)}.json"

    def _name(self, training: Training) -> str:
        digest = hashlib.sha256(self._stamp + msgspec.json.encode(training)).hexdigest()
        return f"{training.kind}-{digest[:20]}"


def _kept(path: Path, make: Callable[[], bytes], decode: Callable[[bytes], Kept]) -> Kept:
    """The content of the file, which is made first if it is missing or damaged."""
    if path.exists():
        try:
            return decode(path.read_bytes())
        except (ModelError, msgspec.DecodeError):
            logs.say(f"{path} is damaged, and is made again")
            path.unlink()
    Folder(path.parent).put(path.name, make())
    return decode(path.read_bytes())


def _validation_start(history: History) -> int:
    return round(len(history) * (1 - VALIDATION))


def _calls(model: Model, history: History) -> NDArray[np.int8]:
    return scores.calls(predict(model, history), model.weights["call"])


def _confusion(model: Model, history: History) -> Confusion:
    labels = labels_of(history, model.spec.label)
    counts: Confusion = scores.confusion(labels, _calls(model, history)).tolist()
    return counts


def _described(training: Training) -> str:
    network = "TABL" if training.spec.bilinear else "CNN"
    model = f"{network} {training.kind}"
    if training.kind == "adapter":
        model += f" of rank {training.recipe.rank} by {training.recipe.strategy.upper()}"
    stocks = ", ".join(training.stocks)
    return f"{model}, on {written(training.days)} of {stocks}, seed {training.seed}"
