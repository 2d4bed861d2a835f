"""What every forecaster is asked: learn from the start of each symbol's history, then forecast the rest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from adapters import scores
from adapters.gate import Forecast
from adapters.history import History
from adapters.model import Card, Model
from adapters.spec import LabelRule, Spec
from adapters.training import predict
from adapters.training.samples import Samples


@dataclass
class Task:
    """A forecaster takes a task and a seed, and returns one `Forecast` of `judged` for each symbol."""

    histories: list[History]
    starts: list[int]  # the first event of each history that is scored
    rule: LabelRule

    @cached_property
    def past(self):
        return [history[:start] for history, start in zip(self.histories, self.starts, strict=True)]

    @cached_property
    def learnt(self):
        """The past of all symbols, with our features."""
        return self._samples(self.past)

    @cached_property
    def whole(self):
        return [self._samples([history]) for history in self.histories]

    @cached_property
    def judged(self):
        return [
            samples[samples.ends >= start]
            for samples, start in zip(self.whole, self.starts, strict=True)
        ]

    def forecasts(self, models):
        """Of one base or merged model for each symbol."""
        symbols = zip(models, self.histories, self.judged, strict=True)
        return [
            Forecast(predict(model, all_)[judged.ends], model.weights["call"])
            for model, all_, judged in symbols
        ]

    def figures(self, forecasts):
        """Macro-F1 in points, MCC, log-loss and calibration error, over all symbols' events together."""
        truth = np.concatenate([judged.truth for judged in self.judged])
        given = np.concatenate([forecast.probabilities for forecast in forecasts])
        counts = scores.confusion(
            truth, np.concatenate([scores.calls(*forecast) for forecast in forecasts])
        )
        certain = np.isin(given, (0, 1)).all()  # a rule that gives no probabilities
        fit = (
            (np.nan, np.nan)
            if certain
            else (scores.log_loss(truth, given), scores.calibration_error(truth, given))
        )
        return np.array([100 * scores.macro_f1(counts), scores.mcc(counts), *fit])

    def _samples(self, histories):
        return Samples.of(Model(Card(Spec(label=self.rule)), {}), histories)
