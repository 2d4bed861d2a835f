"""`streamer compare`, against plain Python over the stored rows."""

import json
import re
import shlex
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from adapters.model import Model
from replay.errors import DataError
from replay.simulator import START_NS
from streamer import load_model
from streamer.errors import StreamerError
from streamer.evaluation.comparison import compare
from tests.evaluation import desk
from tests.evaluation.desk import CALL, PUT, matured, mean_over_symbols, r2_of
from tests.evaluation.pages import run
from tests.evaluation.stores import ROOT, f1_of
from tests.markets import market
from tests.topics import Topics

pytestmark = pytest.mark.slow


def contest(result, score):
    (found,) = (each for each in result.scores if each.score == score)
    return found


def mean_r2(rows, key="expected_bps"):
    return mean_over_symbols(rows, partial(r2_of, horizon="5s", key=key))


def saved(path, **columns):
    pq.write_table(pa.table(columns), path)
    return str(path)


def test_two_stores_with_paired_intervals_and_their_settings(
    readapted, adapted_once, rows, rows_once
):
    result = json.loads(run("compare", readapted, adapted_once, "--json"))
    scores = {each["score"]: each for each in result["scores"]}
    common = [[row for row in each if row["scored"] and row["final"]] for each in (rows, rows_once)]
    assert result["events"] == len(common[0])
    wanted = {
        "macro_f1": [
            mean_over_symbols(each, partial(f1_of, forecaster="served")) for each in common
        ],
        "r2_5s": [mean_r2(matured(each, "5s")) for each in common],
    }
    for score, values in wanted.items():
        first, second = scores[score]["standings"]
        assert [first["score"]["value"], second["score"]["value"]] == pytest.approx(values)
        assert first["difference"] is None
        difference, own = second["difference"], second["score"]
        assert difference["value"] == pytest.approx(values[1] - values[0])
        assert 0 < difference["high"] - difference["low"] < own["high"] - own["low"]
    assert result["settings"] == {"rank": {str(readapted): None, str(adapted_once): 7}}


def test_stores_are_matched_by_time_where_their_seq_differs(readapted, arrivals, rows, tmp_path):
    late = desk.served(tmp_path / "late", arrivals[9_001:])
    theirs = {
        (row["symbol"], row["ts"])
        for row in desk.outcome_rows(late)
        if row["scored"] and row["final"]
    }
    common = [row for row in matured(rows, "5s") if (row["symbol"], row["ts"]) in theirs]
    found = contest(compare([str(readapted), str(late)]), "r2_5s")
    assert found.events == len(common) < len(rows) / 2
    assert found.standings[0].score.value == pytest.approx(mean_r2(common))


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_a_users_own_forecasts(readapted, rows, tmp_path, form):
    common = matured(rows, "5s")[::2]
    for number, row in enumerate(common):
        row["own_5s"] = round(0.5 * row["moves"]["5s"] + 0.1 * (number % 3), 3)
    # Backwards, after a stale forecast for one of the same times, and with a time that is no event.
    lines = [(row["symbol"], row["ts"], row["own_5s"]) for row in reversed(common)]
    lines = [(*lines[0][:2], 99.0), (CALL, desk.FIRST_NS + 7, 99.0), *lines]
    path = tmp_path / f"own.{form}"
    if form == "csv":
        text = "".join(f"{name};{ts};{value}\r\n".replace(".", ",") for name, ts, value in lines)
        path.write_text("Symbol;TS;Expected_BPS_5s\r\n" + text, encoding="utf-8-sig")
    else:
        symbol, ts, expected = zip(*lines, strict=True)
        saved(
            path, symbol=symbol, ts=pa.array(ts, pa.timestamp("ns")), expected_bps_5000ms=expected
        )

    result = compare([str(readapted), str(path)])
    assert [each.score for each in result.scores] == ["r2_5s"]
    ours, theirs = result.scores[0].standings
    assert result.scores[0].events == len(common)
    assert (ours.score.value, theirs.score.value) == pytest.approx(
        (mean_r2(common), mean_r2(common, "own"))
    )
    assert theirs.difference.sign == 1
    assert result.notes == [f"{path} has no forecasts at 100ms, 1s, 30s."]
    assert compare([str(path), str(readapted)]).scores[0].standings[1].difference.sign == -1


def test_the_table_gives_a_verdict_for_each_score(readapted, adapted_once):
    printed = run("compare", readapted, adapted_once, "--symbol", PUT)
    figure = r"-?[\d.+]+ \(-?[\d.+]+ to -?[\d.+]+\)"
    assert re.search(
        rf"R² 5s +[\d,]+ +{adapted_once} +{figure} +{figure} +(better|worse|unclear)", printed
    )
    assert re.search(r"R² 100ms .* too little data", printed)
    assert re.search(r"\nrank +- +7\n", printed)


def test_stores_of_another_sampling_have_no_macro_f1_in_common(readapted, arrivals, tmp_path):
    sampled = str(desk.served(tmp_path / "sampled", arrivals, sample="2"))
    result = compare([str(readapted), sampled])
    assert [each.score for each in result.scores] == ["r2_100ms", "r2_1s", "r2_5s", "r2_30s"]
    assert result.notes[0].startswith(f"{sampled} has no macro-F1")
    assert list(result.settings["sample"].values()) == ["all", "2"]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (
            {"symbol": ["other"], "expected_bps_1s": [1.0]},
            "a symbol in common: .*parquet has other$",
        ),
        ({"symbol": [PUT], "expected_bps_1s": [1.0]}, "by their exact time"),
        ({"symbol": [PUT], "forecast": [1.0]}, "expected_bps_"),
        ({"symbol": [PUT], "expected_bps_soon": [1.0]}, "expected_bps_soon must end in a horizon"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_with_the_cause(readapted, tmp_path, columns, cause):
    path = saved(tmp_path / "own.parquet", ts=[desk.FIRST_NS + 7], **columns)
    with pytest.raises((StreamerError, DataError), match=cause):
        compare([str(readapted), path])


def test_a_store_is_needed_and_counts_once(readapted, tmp_path):
    path = saved(tmp_path / "own.parquet", symbol=[PUT], ts=[desk.FIRST_NS], expected_bps_1s=[1.0])
    with pytest.raises(StreamerError, match="at least one store"):
        compare([path])
    with pytest.raises(StreamerError, match="only once"):
        compare([str(readapted)] * 2)


def test_the_manuals_commands_and_its_recipe_for_a_challenger(brokers, daemons):
    text = (ROOT / "docs" / "evaluating.md").read_text()
    lines = [line.removesuffix(" &") for line in text.splitlines() if line.startswith("streamer ")]
    report, _explain, compare_all, fork, start, try_base, compare_forks, promote = (
        shlex.split(line)[1:] for line in lines
    )
    folder = daemons.folder
    base = load_model()
    new = Model(replace(base.card, events=1), base.weights | {"call": base.weights["call"] ** 0})
    (folder / "new.safetensors").write_bytes(new.to_bytes())
    books = market(("A",), 3_000, rate=4, start_ns=START_NS - 100 * 10**9)
    topics = Topics(brokers)
    production = daemons.start(*topics.flags(), "--no-adapt")
    topics.send(books[:300])
    production.wait_for(lambda: topics.committed() == 300)

    def serves_new_base(daemon):
        """A daemon loads a new base before its partitions take it up."""
        return f'model_info{{model="{new.id}",symbol="A"}}' in daemon.get("/metrics")

    run(*fork, cwd=folder)
    flags = dict(zip(start[1::2], start[2::2], strict=True))
    store = folder / flags.pop("--store")
    del flags["--listen"]  # the test's daemons get free ports
    flags = {flag: value + topics.name * (not value.isdigit()) for flag, value in flags.items()}
    topics.create(flags["--output-topic"])
    challenger = daemons.start(*topics.flags(), "--no-adapt", *chain(*flags.items()), store=store)
    challenger.ready()
    run(*try_base[:-1], challenger.url, cwd=folder)
    challenger.wait_for(lambda: serves_new_base(challenger))
    topics.send(books[300:])
    for daemon in (challenger, production):
        daemon.wait_for_events(3_000)
    challenger.stop()
    production.wait_for(lambda: topics.committed() == 3_000)

    printed = run(*compare_forks, cwd=folder)
    assert "Compared on 2,690 events" in printed  # the 2,700 after the fork, less the unlabelled
    assert "a fork has copied their predictions" in printed
    later = run(*compare_forks, "--since", "2024-01-02T09:00", cwd=folder)
    assert f"Compared on {(books.ts_ns >= START_NS).sum() - 10:,} events" in later
    assert re.search(rf"\nbase +{base.id} +{new.id}\n", printed) and "\nrank " in printed
    run(*promote, "--url", production.url, cwd=folder)
    production.wait_for(lambda: serves_new_base(production))
    mine = "".join(f"A,{ts_ns},0\n" for ts_ns in books.ts_ns)
    (folder / "mine.csv").write_text("symbol,ts,expected_bps_1s\n" + mine)
    assert re.search(r"R² 1s .* mine.csv +0.00 .* worse", run(*compare_all, cwd=folder))
    run(*report, cwd=folder)
    words = " ".join((folder / "report.html").read_text().split())
    assert "a size of 50,000 and a delay of 5 ms" in words
