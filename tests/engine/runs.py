"""Short ways to run an engine and look at what it gave."""

from functools import cache

from streamer.engine import Step, records
from tests.markets import ORDER, engine, made_up_adapter, random_model


@cache
def base():
    """A base with horizons and context."""
    return random_model()


def adapted_engine(symbol="B", sample="all"):
    served = engine(base(), sample)
    served.swap(symbol, made_up_adapter(base(), symbol))
    return served


def run(served, *batches):
    return Step.join([served.process(books)[0] for books in batches])


def tables(step):
    return [table(step).sort_by(ORDER) for table in (records.predictions, records.outcomes)]
