import pytest

from tests.evaluation import desk


@pytest.fixture(scope="session")
def arrivals():
    return desk.market()


@pytest.fixture(scope="session")
def readapted(arrivals, tmp_path_factory):
    """A store in which each symbol has had two adapters."""
    return desk.served(tmp_path_factory.mktemp("desk") / "readapted", arrivals, (8_500, 11_000))


@pytest.fixture(scope="session")
def adapted_once(arrivals, tmp_path_factory):
    """The same market, on which the first adapters were kept."""
    return desk.served(tmp_path_factory.mktemp("desk") / "once", arrivals, (8_500,), rank=7)


@pytest.fixture(scope="session")
def rows(readapted):
    return desk.outcome_rows(readapted)


@pytest.fixture(scope="session")
def rows_once(adapted_once):
    return desk.outcome_rows(adapted_once)
