"""Models and their scores, each made once and kept in a folder.

A file is named after the data, the release and all of its `Training`, and is written whole or not at all. So a run
that was killed loses one training at most, and a run with other data or settings finds nothing that is not its own.
"""

import hashlib
from collections.abc import Callable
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
from streamer.store.files import write_once

Kept = TypeVar("Kept")
Confusion = list[list[int]]  # [truth][call]


class Outcome(msgspec.Struct, frozen=True):
    training: Training
    parameters: int  # to store; of an adapter, only its own
    validation: dict[
        str, Confusion
    ]  # by stock, on the last tenth of the training's days, which it does not learn
    test: dict[str, Confusion]


class Workshop:
    def __init__(self, dataset: Dataset, folder: Path) -> None:
        self.dataset, self._folder = dataset, folder
        self._stamp = f"{version('lob-streamer')} {dataset.digest}".encode()
        self._outcomes: dict[Training, Outcome] = {}

    def complete(self, trainings: list[Training]) -> None:
        lacking = [training for training in trainings if not self._outcome_path(training).exists()]
        done = len(trainings) - len(lacking)
        logs.say(
            f"{done:,} of {len(trainings):,} trainings are done; if this is stopped, the same command goes on"
        )
        with logs.progress("training") as progress:
            for number, training in enumerate(lacking, done + 1):
                progress(number - 1, len(trainings))
                logs.say(f"training {number:,} of {len(trainings):,}: {_described(training)}")
                self.outcome(training)

    def outcome(self, training: Training) -> Outcome:
        if training not in self._outcomes:
            self._outcomes[training] = _kept(
                self._outcome_path(training),
                lambda: msgspec.json.encode(self._score(training)),
                msgspec.json.Decoder(Outcome).decode,
            )
        return self._outcomes[training]

    def test_calls(self, training: Training, stock: str) -> NDArray[np.int8]:
        return _calls(self._merged(training), self.dataset.test(stock))

    def _model(self, training: Training) -> Model:
        path = self._folder / "models" / f"{self._name(training)}.safetensors"
        return _kept(path, lambda: self._train(training).to_bytes(), Model.from_bytes)

    def _merged(self, training: Training) -> Model:
        model = self._model(training)
        return (
            merge(self._model(training.base), model)
            if training.base and training.kind == "adapter"
            else model
        )

    def _train(self, training: Training) -> Model:
        histories = [self.dataset.of(stock, training.days) for stock in training.stocks]
        if training.recipe.schedule != "plateau":  # which holds out the validation events itself
            histories = [history[: _validation_start(history)] for history in histories]
        if training.base is None:
            return train_base(histories, training.spec, training.recipe, training.seed)
        learn = train_adapter if training.kind == "adapter" else fine_tune
        return learn(self._model(training.base), histories, training.recipe, training.seed)

    def _score(self, training: Training) -> Outcome:
        model, validation, test = self._merged(training), {}, {}
        for stock in training.stocks if training.base else SYMBOLS:
            history = self.dataset.of(stock, training.days)
            validation[stock] = _confusion(model, history[_validation_start(history) :])
            test[stock] = _confusion(model, self.dataset.test(stock))
        weights = self._model(training).weights
        parameters = sum(weight.size for name, weight in weights.items() if name[0].isdigit())
        return Outcome(training, parameters, validation, test)

    def _outcome_path(self, training: Training) -> Path:
        return self._folder / "scores" / f"{self._name(training)}.json"

    def _name(self, training: Training) -> str:
        return f"{training.kind}-{hashlib.sha256(self._stamp + msgspec.json.encode(training)).hexdigest()[:20]}"


def _kept(path: Path, make: Callable[[], bytes], decode: Callable[[bytes], Kept]) -> Kept:
    if path.exists():
        try:
            return decode(path.read_bytes())
        except (ModelError, msgspec.DecodeError):
            logs.say(f"{path} is damaged, and is made again")
            path.unlink()
    write_once(path, make())
    return decode(path.read_bytes())


def _validation_start(history: History) -> int:
    return round(len(history) * (1 - VALIDATION))


def _calls(model: Model, history: History) -> NDArray[np.int8]:
    return scores.calls(predict(model, history), model.weights["call"])


def _confusion(model: Model, history: History) -> Confusion:
    counts: Confusion = scores.confusion(
        labels_of(history, model.spec.label), _calls(model, history)
    ).tolist()
    return counts


def _described(training: Training) -> str:
    network, recipe = "TABL" if training.spec.bilinear else "CNN", training.recipe
    detail = (
        f" of rank {recipe.rank} by {recipe.strategy.upper()}" if training.kind == "adapter" else ""
    )
    stocks = ", ".join(training.stocks)
    return f"{network} {training.kind}{detail}, on {written(training.days)} of {stocks}, seed {training.seed}"
