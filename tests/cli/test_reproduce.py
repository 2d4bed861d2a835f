"""`streamer reproduce` on ten tiny made-up days in FI-2010's own format."""

import io
import json
import shutil
import statistics
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache
from unittest import mock

import numpy as np
import pytest

from adapters.model import Model, merge
from adapters.training.autograd import torch_forward
from streamer.cli import run_command
from streamer.paper import cache as trainings
from tests.daemons import streamer
from tests.manual import commands

pytestmark = pytest.mark.slow

STOCKS = [f"stock{number}" for number in range(1, 6)]
EVENTS = 60  # of a stock in a day
TEST_DAYS = (8, 9, 10)
DOWN, FLAT, UP = range(3)
SMALL = ("--network", "tabl", "--layers", "8x5", "--seeds", "2", "--ranks", "1,3", "--budget", "20")
ONLINE = (*SMALL, "--only", "online")


@cache
def made_up(stock, day):
    """Books in cents and shares, and labels that mostly repeat the last move, as FI-2010's do."""
    random = np.random.default_rng([STOCKS.index(stock), day])
    moves = random.integers(-1, 2, EVENTS)
    bid = 1000 * (1 + STOCKS.index(stock)) + moves.cumsum()
    levels = random.integers(100, 900, (EVENTS, 40)).astype(float)
    levels[:, 0::4], levels[:, 2::4] = bid[:, None] + np.arange(1, 11), bid[:, None] - np.arange(10)
    return levels, np.where(random.random(EVENTS) < 0.8, moves + 1, random.integers(0, 3, EVENTS))


def write_days(folder, days, scaling="DecPre", stocks=STOCKS):
    folder.mkdir()
    for day in days:
        levels, labels = (
            np.concatenate(each) for each in zip(*(made_up(s, day) for s in stocks), strict=True)
        )
        rows = np.zeros((149, len(labels)))
        rows[:40] = (
            levels / np.tile([1e4, 1e5], 20) if scaling == "DecPre" else (levels - 3000) / 1414
        ).T
        rows[144:] = 3 - labels
        name = f"{'Train' if day == 1 else 'Test'}_Dst_NoAuction_{scaling}_CF_{max(day - 1, 1)}.txt"
        np.savetxt(folder / name, rows, "%16.7e", "")
    return folder


def run(*arguments, plots=False):
    """The exit code, the output and the log. In this process, so that torch is imported once."""
    out, log = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", ["streamer", "reproduce", *map(str, arguments)]),
        mock.patch("streamer.paper.run.find_spec", lambda name: plots),
        redirect_stdout(out),
        redirect_stderr(log),
    ):
        code = run_command()
    return code, out.getvalue(), log.getvalue()


def report_of(*arguments, **options):
    code, out, log = run(*arguments, "--json", **options)
    assert code == 0, log
    return json.loads(out)


def row_of(report, table, **cells):
    (row,) = [row for row in report["tables"][table]["rows"] if cells.items() <= row.items()]
    return row


def stored(out, kind, stocks, seed, days=range(1, 8), **recipe):
    """The model of one training, merged if it is an adapter."""
    wanted = {"kind": kind, "stocks": stocks, "seed": seed, "days": list(days)}
    trainings = {
        path.stem: json.loads(path.read_text())["training"] for path in (out / "scores").iterdir()
    }
    for name, training in trainings.items():
        if wanted.items() <= training.items() and recipe.items() <= training["recipe"].items():
            model = Model.from_bytes((out / "models" / f"{name}.safetensors").read_bytes())
            base = training["base"]
            return (
                merge(stored(out, "base", base["stocks"], seed, base["days"]), model)
                if kind == "adapter"
                else model
            )
    raise AssertionError(f"no model of {wanted}")


def calls_of(model, stock, day):
    """Of the events that have nine before them."""
    inputs = (
        made_up(stock, day)[0] / np.tile([100, 1], 20) - model.weights["input.mean"]
    ) / model.weights["input.scale"]
    windows = np.array([inputs[end - 9 : end + 1] for end in range(9, EVENTS)], np.float32)
    return (torch_forward(model)(windows) * model.weights["call"]).argmax(1)


def pairs_of(call, stocks):
    """Label and call of each test event."""
    return [
        pair
        for stock in stocks
        for day in TEST_DAYS
        for pair in zip(made_up(stock, day)[1][9:], call(stock, day), strict=True)
    ]


def last_move(stock, day):
    return (np.sign(np.diff(made_up(stock, day)[0][:, 0])) + 1)[8:]


def f1_of(pairs):
    hits = [pairs.count((kind, kind)) for kind in range(3)]
    return 100 * statistics.mean(
        2 * hits[kind] / sum(pair.count(kind) for pair in pairs) for kind in range(3)
    )


@pytest.fixture(scope="module")
def ten_days(tmp_path_factory):
    return write_days(tmp_path_factory.mktemp("input") / "ten", range(1, 11))


@pytest.fixture(scope="module")
def whole(ten_days, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    return out, report_of(ten_days, "--out", out, *SMALL)


def test_setup_1_scores_the_new_stock_on_days_8_to_10(whole):
    out, report = whole
    row = row_of(report, "setup1", stock="stock2", method="aTABL-IS2")
    models = [
        stored(out, "adapter", ["stock2"], seed, rank=row["rank"][0], strategy="is2")
        for seed in (0, 1)
    ]
    pairs = [
        pairs_of(lambda *where, model=model: calls_of(model, *where), ["stock2"])
        for model in models
    ]
    assert row["F1"]["by_seed"] == pytest.approx([f1_of(each) for each in pairs])
    assert row["F1"]["deviation"] == pytest.approx(statistics.stdev(map(f1_of, pairs)))
    assert row["accuracy"]["mean"] == pytest.approx(
        100 * np.mean([a == b for each in pairs for a, b in each])
    )
    by_stock = [
        row_of(report, "setup1", stock=stock, method="aTABL-IS2")["F1"]["mean"] for stock in STOCKS
    ]
    average = row_of(report, "setup1", stock="average", method="aTABL-IS2")
    assert average["F1"]["mean"] == pytest.approx(statistics.mean(by_stock))


def test_setup_2_serves_the_old_stocks_by_the_base_and_counts_what_is_stored(whole):
    out, report = whole
    serving = dict.fromkeys(STOCKS[:3], stored(out, "base", STOCKS[:3], 0))
    for path in (out / "scores").glob("fine-tuned-*"):
        training = json.loads(path.read_text())["training"]
        if (training["seed"], training["base"]["stocks"]) == (0, STOCKS[:3]):
            content = (out / "models" / f"{path.stem}.safetensors").read_bytes()
            serving[training["stocks"][0]] = Model.from_bytes(content)
    tuned, adapted = (
        row_of(report, "setup2", method=name) for name in ("TABL-fine-tune", "aTABL-IS1")
    )
    pairs = pairs_of(lambda stock, day: calls_of(serving[stock], stock, day), STOCKS)
    assert tuned["F1"]["by_seed"][0] == pytest.approx(f1_of(pairs))

    matrices = [(8, 40), (10, 5), (3, 8), (5, 5), (5, 1)]
    base = sum(a * b for a, b in matrices) + 8 * 5 + 3 + 1  # with the biases and λ
    assert tuned["parameters"] == 3 * base
    assert adapted["parameters"] == base + sum(
        min(k, a, b) * (a + b) for k in adapted["rank"] for a, b in matrices
    )


def test_no_model_has_learnt_from_a_test_day_or_its_own_validation_events(whole):
    out, _ = whole
    late_on_day_7 = np.datetime64("2010-06-09T13:45", "ns").astype(int)
    spans = [
        span
        for path in (out / "models").iterdir()
        for span in Model.from_bytes(path.read_bytes()).card.trained_on
    ]
    assert max(span.last_ns for span in spans) < late_on_day_7
    base = stored(out, "base", STOCKS, 0, days=range(1, 6))
    assert max(span.last_ns for span in base.card.trained_on) < np.datetime64(
        "2010-06-08", "ns"
    ).astype(int)


def test_the_rank_is_chosen_on_validation(whole):
    _, report = whole
    test_would_differ = False
    for stock in STOCKS:
        rows = [
            row_of(report, "ranks", stock=stock, method="aTABL-IS1", rank=rank) for rank in (1, 3)
        ]
        best = max(rows, key=lambda row: row["validation F1"]["mean"])
        assert [row for row in rows if row["chosen"]] == [best]
        assert row_of(report, "setup1", stock=stock, method="aTABL-IS1")["rank"] == [best["rank"]]
        test_would_differ |= best is not max(rows, key=lambda row: row["F1"]["mean"])
    assert test_would_differ


def test_the_last_move_is_scored_on_the_same_events(whole):
    _, report = whole
    naive = "Repeat the last move"
    assert row_of(report, "online", method=naive)["F1"]["mean"] == pytest.approx(
        f1_of(pairs_of(last_move, STOCKS))
    )
    pairs = pairs_of(last_move, ["stock3"])
    right = [label == call for label, call in pairs if call != FLAT]
    assert row_of(report, "win-rate", stock="stock3")["naive win rate"]["mean"] == pytest.approx(
        100 * np.mean(right)
    )
    row = row_of(report, "confusion", stock="stock3", method=naive, label="down")
    assert row["called up"]["mean"] == pairs.count((DOWN, UP))


def test_trades_buy_at_the_ask_and_sell_at_the_bid(whole):
    out, report = whole
    model, entry, returns = stored(out, "base", STOCKS, 1), None, []
    for day in TEST_DAYS:
        for book, call in zip(
            made_up("stock3", day)[0][9:], calls_of(model, "stock3", day), strict=True
        ):
            if call == UP and entry is None:
                entry = book[0]
            elif call == DOWN and entry is not None:
                entry, returns = None, [*returns, book[2] / entry - 1]
    row = row_of(report, "trading", stock="stock3", method="TABL")
    assert row["trades"]["by_seed"][1] == len(returns) > 0
    assert row["return"]["by_seed"][1] == pytest.approx(100 * sum(returns))


def test_a_stopped_run_goes_on_where_it_was_and_ends_the_same(whole, ten_days, tmp_path):
    with mock.patch.object(trainings, "train_adapter", side_effect=KeyboardInterrupt):
        assert run(ten_days, "--out", tmp_path, *ONLINE)[0] == 130
    with mock.patch.object(trainings, "train_base", wraps=trainings.train_base) as train_base:
        report = report_of(ten_days, "--out", tmp_path, *ONLINE)
    assert [call.args[3] for call in train_base.call_args_list] == [1, 1]  # only the second seed's
    assert report["tables"]["online"] == whole[1]["tables"]["online"]


def test_damaged_files_are_made_again(whole, ten_days, tmp_path):
    out = shutil.copytree(whole[0], tmp_path / "out")
    name = min((out / "scores").glob("adapter-*")).stem
    for path in out.glob(f"*/{name}.*"):
        path.write_bytes(path.read_bytes()[:100])
    assert report_of(ten_days, "--out", out, *SMALL) == whole[1]
    assert (out / "models" / f"{name}.safetensors").stat().st_size > 100


@pytest.mark.parametrize(
    ("days", "more"),
    [(range(1, 9), ()), (range(1, 11), ("--budget", "5")), (range(1, 11), ("--labels", "forward"))],
)
def test_other_data_or_settings_reuse_nothing(whole, tmp_path, days, more):
    out = shutil.copytree(whole[0], tmp_path / "out")
    with mock.patch.object(trainings, "train_base", side_effect=KeyboardInterrupt):
        _, _, log = run(write_days(tmp_path / "in", days), "--out", out, *ONLINE, *more)
    assert '"0 of 14 trainings are done' in log


def test_forward_labels_have_their_own_naive_rule_and_no_figure_of_the_paper(ten_days, tmp_path):
    report = report_of(ten_days, "--out", tmp_path, *ONLINE, "--labels", "forward", "--seeds", "1")
    pairs = []
    for mids in (made_up(stock, day)[0][:, 0] - 0.5 for stock in STOCKS for day in TEST_DAYS):
        bps = [
            1e4 * (mids[event + 1 : event + 11].mean() / mids[event] - 1)
            for event in range(EVENTS - 10)
        ]
        labels = [UP if move > 0.2 else DOWN if move < -0.2 else FLAT for move in bps]
        pairs += zip(labels[9:], [FLAT, *labels], strict=False)
    assert row_of(report, "online", method="Repeat the newest label")["F1"][
        "mean"
    ] == pytest.approx(f1_of(pairs))
    assert "paper's F1" not in row_of(report, "online", method="TABL-base")


def test_z_scores_of_three_days_give_tables_without_trading_and_say_so(tmp_path):
    folder = write_days(tmp_path / "in", (1, 2, 3), "ZScore")
    code, out, log = run(
        folder, "--out", tmp_path / "out", "--quick", "--budget", "2", "--only", "online,trading"
    )
    assert code == 0, log
    assert "trained on days 1-2, tested on day 3" in out
    assert "No trading" in out and "Long-only" not in out
    assert "| aCNN |" in (tmp_path / "out" / "results.md").read_text()
    assert "pip install matplotlib" in log and not list(tmp_path.glob("out/*.png"))
    assert "no prices" in run(folder, "--out", tmp_path / "out", "--labels", "forward")[2]


def test_without_a_budget_every_kind_of_model_follows_the_papers_schedule(ten_days, tmp_path):
    few = ("--network", "tabl", "--layers", "8x5", "--seeds", "1", "--ranks", "20")
    report = report_of(ten_days, "--out", tmp_path, *few, "--only", "online")
    assert "cut on a plateau" in " ".join(report["conditions"])
    made = [json.loads(path.read_text())["training"] for path in (tmp_path / "scores").iterdir()]
    assert {(each["kind"], each["recipe"]["schedule"]) for each in made} == {
        (kind, "plateau") for kind in ("base", "fine-tuned", "adapter")
    }


def test_the_manuals_commands(ten_days, tmp_path):
    """A flag that is given again replaces the first, which keeps the trainings few and short."""
    shutil.make_archive(tmp_path / "data", "zip", ten_days)
    (replay,) = commands("docs/paper.md")
    printed = streamer(*replay, "--layers", "8x5", cwd=tmp_path).stdout
    assert "F1 last move" in printed and "stock5" in printed
    for _, *arguments in commands("docs/paper.md", 1):
        with chdir(tmp_path):
            code, out, log = run(*arguments, *ONLINE)
        assert code == 0, log
        assert "Online learning" in out
        assert "aTABL-IS1" in (tmp_path / "results" / "results.md").read_text()


def test_each_table_is_plotted(whole, ten_days, tmp_path):
    pytest.importorskip("matplotlib")
    out = shutil.copytree(whole[0], tmp_path / "out")
    (out / "online.png").write_text("of an earlier run")
    parts = ["confusion", "ranks", "setup2", "trading", "win-rate"]
    report_of(ten_days, "--out", out, *SMALL, "--only", ",".join(parts), plots=True)
    assert (
        sorted(path.stem for path in out.glob("*.png") if path.read_bytes().startswith(b"\x89PNG"))
        == parts
    )


def simulated(path):
    with mock.patch("sys.argv", ["streamer", "simulate", "--out", str(path), "--events", "50"]):
        assert run_command() == 0
    return path


@pytest.mark.parametrize(
    ("make", "more", "cause"),
    [
        (simulated, (), "not FI-2010"),
        (lambda path: write_days(path, (1, 10)), (), "the input has days 1, 10"),
        (
            lambda path: write_days(path, (1, 2, 3), stocks=STOCKS[:2]),
            (),
            "the input has stock1, stock2",
        ),
        (lambda path: path, ("--only", "table9"), "not one of setup1"),
        (lambda path: path, ("--ranks", "4-2"), "such as 1,4,16"),
        (lambda path: path, ("--labels", "mine"), "not published or forward"),
        (lambda path: path.parent, (), "would be read as input"),
    ],
)
def test_what_cannot_be_run_gets_one_line_and_no_folder(tmp_path, make, more, cause):
    code, _, log = run(make(tmp_path / "in"), "--out", tmp_path / "out", *more)
    assert code == 1
    assert log.splitlines()[-1].startswith("error: ") and cause in log.splitlines()[-1]
    assert not (tmp_path / "out").exists()
