"""Every verdict follows from the figure that is printed beside it, and tells what happened."""

import re
from copy import copy, deepcopy
from html import unescape

import numpy as np
import pytest

from streamer.evaluation.answers import Answers
from streamer.evaluation.charts import Axis, Chart, Line
from streamer.evaluation.explaining import Explanation, Worth
from streamer.evaluation.intervals import Estimate
from streamer.evaluation.page import render
from streamer.evaluation.report import Report
from streamer.evaluation.taker import Terms
from streamer.store.store import Store
from tests.evaluation.pages import report, table, words
from tests.local import InlineTrainer, ask, keeping, local, swapping
from tests.markets import market

pytestmark = pytest.mark.slow

FIGURE = re.compile(r"([-+]?[\d.]+)(%| points| bps| sigmas) \(([-+]?[\d.]+) to ([-+]?[\d.]+)\)")
GOOD = r"Yes|It helps|Adapting again pays|The forecast improves|The fills that remain gain"
BAD = r"No[.,]|Not at|.* does harm|The forecast worsens|The fills that remain lose"


@pytest.fixture(scope="module")
def found(readapted):
    """With a rebate, so that the taker trades at several horizons."""
    return Report(Store.existing(readapted), None, Terms(fee_bps=-0.6))


def answered(found, summary, explanations=()):
    """The report, had it come to this summary."""
    changed = copy(found)
    changed.summary = summary
    changed.answers = Answers(found.evidence, summary, explanations, []).by_question()
    return changed


def drawn(random, around=0.0):
    """A figure of any size, often with an end that rounds to `around`."""
    value, margin = 10 ** random.uniform(-6, 0, 2)
    if random.random() < 0.5:
        margin = value * random.uniform(0.98, 1.02)
    if random.random() < 0.3:
        margin = value / 10
    value = around + value * random.choice([-1, 1])
    return Estimate(float(value), float(value - margin), float(value + margin))


def test_each_verdict_follows_from_the_first_figure_after_it(found):
    random = np.random.default_rng(0)
    seen = set()
    for _ in range(40):
        summary = deepcopy(found.summary)
        for at in summary.horizons.values():
            for each in (
                at.r2,
                at.adapted,
                at.frozen,
                at.maker["markouts_bps"],
                at.taker["mean_bps"],
            ):
                for name in each.estimates if each else ():
                    each.estimates[name] = drawn(random)
        summary.headline.width.estimates["error_sigmas"] = drawn(random, random.choice([0.8, 1.25]))
        worth = Worth("{mine}", "signal", "1s", *(drawn(random) for _ in range(3)))
        page = render(answered(found, summary, [Explanation("A", 1, {}, [worth])]))
        verdicts = re.findall(r'<b class="(good|bad|unclear)">(.*?)</b>(.*?)</p>', page, re.S)
        assert len(verdicts) == 8 + len(summary.traded)
        for tone, verdict, text in verdicts:
            _, unit, *ends = FIGURE.search(unescape(text).replace("−", "-")).groups()
            low, high = map(float, ends)
            if unit == " sigmas":
                cases = {
                    ("good", "Yes"): low >= 0.8 and high <= 1.25,
                    ("bad", "It is too narrow"): low > 1.25,
                    ("bad", "It is too wide"): high < 0.8,
                }
            else:
                cases = {("good", GOOD): low > 0, ("bad", BAD): high < 0}
            wanted = next(filter(cases.get, cases), ("unclear", "The data cannot tell"))
            assert tone == wanted[0] and re.match(wanted[1], verdict), (verdict, text)
            seen.add(wanted)
    assert len(seen) == 6


def test_adapting_is_judged_by_r2_and_not_by_macro_f1(found):
    summary = deepcopy(found.summary)
    summary.classes.estimates["over_base"] = Estimate(0.05, 0.04, 0.06)
    summary.frozen_classes.estimates["over_frozen"] = Estimate(0, -0.01, 0.01)
    summary.headline.adapted.estimates["over_base"] = Estimate(-0.02, -0.03, -0.01)
    summary.headline.frozen.estimates["over_frozen"] = Estimate(0.011, 0.006, 0.015)
    assert words(render(answered(found, summary)), "adapting") == (
        "No. Adapters change the base's R² at 1s by −2.0 points (−3.0 to −1.0). "
        "Adapting again pays. "
        "Against the first adapter, later ones change R² at 1s by +1.1 points (+0.6 to +1.5)."
    )


def test_a_horizon_that_makes_money_leads_even_if_another_trades_more(found):
    summary = deepcopy(found.summary)
    *others, rarest = sorted(summary.traded, key=lambda at: -at.taker["trades"])
    for at in others:
        at.taker["mean_bps"].estimates["gain"] = Estimate(-1, -2, -0.5)
    rarest.taker["mean_bps"].estimates["gain"] = Estimate(1, 0.5, 2)
    taker = words(render(answered(found, summary)), "taker")
    assert taker.startswith(f"Yes, at {rarest.name}.")
    assert f"Not at {others[0].name}." in taker


def test_a_makers_rebate_is_in_the_makers_figures_alone(readapted, found):
    before = render(found)
    after = report(readapted, fee_bps=-0.6, maker_fee_bps=-2)
    for row, change in (
        ("All fills", 2),
        ("Pulled at any forecast", 2),
        ("gain over all fills", 0),
    ):
        old, new = (
            float(table(page, "markouts")[row][1].replace("−", "-")) for page in (before, after)
        )
        assert new - old == pytest.approx(change, abs=0.011)
    assert "before fees" in words(before, "maker") and "rebate" not in words(before, "maker")
    assert "after a rebate of 2 bps a fill" in words(after, "maker")
    assert words(after, "taker") == words(before, "taker")
    assert "after a rebate of 0.6 bps each way" in words(after, "taker")


def test_the_wait_for_the_next_snapshot_shows_in_the_delay_and_the_holding_time(tmp_path):
    books = market(("A",), 4_000, rate=4)
    books.ts_ns = books.ts_ns[0] + np.arange(len(books)) * 500_000_000
    with local(tmp_path / "store", adapt=False) as replay:
        replay.serve(books)
    for delay_ms, applied, held in ((10, "500", "510"), (700, "700", "1,000")):
        page = report(tmp_path / "store", delay_ms=delay_ms, fee_bps=-5, size=1)
        assert table(page, "round-trips")["1s"][-2:] == [applied, held]
        assert f"an order was filled {applied} ms after its forecast" in words(page, "taker")


def failing():
    def answer(job):
        raise ValueError("the disk is full")

    return InlineTrainer(answer)


def adapting_after(path, trainer, *actions):
    """The answer on adapting, where the operator asked for these at even steps."""
    books = market(("A",), 3_500 + 1_500 * len(actions), rate=4)
    with local(path, trainer, adapt=False) as replay:
        replay.serve(books[:3_500])
        for start, action in zip(range(3_500, len(books), 1_500), actions, strict=True):
            ask(replay, action)
            replay.serve(books[start : start + 1_500])
    return Report(Store.existing(path), None, Terms())


def test_a_failed_adaptation_is_told_with_its_reason(tmp_path):
    told = words(render(adapting_after(tmp_path / "store", failing(), "adapt")), "adapting")
    assert told.startswith("1 attempt to change the model failed. Only the base has served.")
    assert "the disk is full" in told


def test_a_candidate_that_was_turned_down_is_no_failure(tmp_path):
    told = words(render(adapting_after(tmp_path / "store", keeping(), "adapt")), "adapting")
    assert told.startswith("No adapter has served.") and "turned down 1 candidate." in told


def test_a_rollback_is_not_taken_for_adapting_again(tmp_path):
    found = adapting_after(tmp_path / "store", swapping(0.1), "adapt", "rollback")
    page = render(found)
    assert "1 rollback." in words(page, "adapting")
    assert "first adapter" not in words(page, "adapting") and 'id="frozen"' not in page
    assert found.summary.adapted == 1_500
    assert 1_400 < found.summary.headline.adapted.events <= 1_500


def test_a_verdict_says_how_many_symbols_it_rests_on(tmp_path):
    with local(tmp_path / "store", swapping(0.1), adapt=False) as replay:
        books = market(("A", "B"), 5_000, rate=4)
        replay.serve(market(("THIN",), 30))
        replay.serve(books[:7_000])
        ask(replay, "adapt", "A")
        replay.serve(books[7_000:])
    page = report(tmp_path / "store", fee_bps=-5)
    for question in ("forecast", "better", "width", "taker"):
        assert "This rests on 2 of 3 symbols." in words(page, question)
    assert "This rests on 1 of 3 symbols." in words(page, "adapting")


def test_the_json_holds_the_answers(found):
    page = render(found)
    answers = found.figures()["answers"]
    assert list(answers) == ["forecast", "better", "width", "adapting", "maker", "taker"]
    for question, findings in answers.items():
        told = " ".join(f"{each['verdict']} {each['text']}" for each in findings)
        assert told == words(page, question)


def test_a_wild_interval_or_point_is_cut_off_and_flattens_nothing():
    points = [(0, 5), (1, 10), (2, -900)]
    line = Line("a", "a", points, [(0, 4, 6), (1, -500, 520), (2, -1_000, -800)])
    chart = Chart.fitted(Axis.of("", ["a", "b", "c"]), "", [line], lowest=-10)
    assert (chart.up.low, chart.up.high) == (-10, 10)
    assert [chart.y(value) for value in (520, -500)] == [0, 100]
    assert {across for across, _ in chart.cut_off(line)} == {1, 2}
