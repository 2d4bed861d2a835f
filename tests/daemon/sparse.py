"""A seeded, sparse and untidy live feed, played to a daemon and to one unbroken engine."""

from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from prometheus_client import generate_latest

import streamer
from adapters.model import with_horizons
from adapters.spec import Spec, parse_horizons
from replay.files.merge import merge
from replay.market.books import ASK_PX, BID_PX, NO_TIME, TRADE_PRICE, Books, concat
from replay.market.sequencer import REASONS, REJECTED
from streamer.adapt import bases
from streamer.adapt.journal import Lookback, latest_days
from streamer.cli.serve import show_scores
from streamer.engine import records
from streamer.errors import StreamerError
from streamer.evaluation.comparison import compare
from streamer.evaluation.page import render
from streamer.evaluation.recent import recent_peers, recent_scores
from streamer.evaluation.report import Report
from streamer.evaluation.taker import Terms
from streamer.store import compaction
from streamer.store.copying import copy_store
from streamer.store.expiry import Expiry
from streamer.store.journal import streams_at
from streamer.store.policy import Policy
from streamer.store.snapshots import stored_symbols
from streamer.store.store import Store
from streamer.store.verifying import verify
from streamer.web.metrics import registry
from streamer.web.observer import Observer
from tests.local import live, submit, swapping
from tests.markets import PAUSE, SECOND, START, cut, engine, random_model

SAMPLES = ("all", "changed", "3", "first:500ms", "500ms")
# What a stretch of the feed can be made of, and what can happen between two stretches.
ROWS = ("books", "mixed", "trades", "faults", "repeats", "still", "pause", "wild", "shallow")
ROWS += ("restamped", "same_time", "after_loss", "resent")
ACTIONS = ("commit", "restart", "crash", "adapt", "rollback", "forget", "base", "compact")
ACTIONS += ("expire", "lost", "status", "move")
TABLES = ("journal", "trades", "predictions", "outcomes")
_DAY_NS = 86_400 * SECOND
_TRADE_ORDER = [("seq", "ascending"), ("size", "ascending")]


def make_small(monkeypatch):
    """Let a few dozen events be enough to adapt, compact and expire. The scenario does upkeep."""
    monkeypatch.setattr("streamer.adapt.answers.MIN_EVENTS", 1)
    monkeypatch.setattr("streamer.store.snapshots.MAX_EVENTS", 20)
    monkeypatch.setattr("streamer.store.compaction.MANY_SEGMENTS", 2)
    for module in ("daemon", "moves", "handover"):
        monkeypatch.setattr(f"streamer.daemon.{module}.FRESH_SECONDS", 0)
    monkeypatch.setattr("streamer.store.upkeep.Upkeep.work", lambda *_: None)


class Feed:
    """Makes stretches of rows. The symbol T only ever has trades."""

    def __init__(self, random, recorded_lag_ns=0):
        self._random = random
        self._now_ns = START
        self._mid = dict.fromkeys("ABC", 100.0)
        self._last = {}  # each symbol's last sound book, with its time
        self._recorded_lag_ns = recorded_lag_ns

    def stretch(self, kind):
        random = self._random
        count = int(random.choice([1, 2, 3, 30] if kind in ("books", "mixed") else [1, 2, 3, 6]))
        symbols = random.choice(list("AABC"), random.integers(1, 3))
        if kind == "pause":
            self._now_ns += int(random.choice([20 * SECOND, 2 * PAUSE, _DAY_NS]))
        rows = concat([self._row(kind, str(random.choice(symbols))) for _ in range(count)])
        if kind == "restamped":
            rows.recorded_ns = rows.ts_ns - self._recorded_lag_ns
        if kind == "after_loss":
            rows.after_loss = np.arange(count) == 0
        return rows

    def _row(self, kind, symbol):
        random = self._random
        if kind != "same_time":
            self._now_ns += int(random.integers(1, 400)) * 10**6
        is_mixed = kind in ("mixed", "restamped", "same_time", "faults")
        if kind == "trades" or (is_mixed and random.random() < 0.4):
            return self._trade(symbol if random.random() < 0.7 else "T", kind == "faults")
        ts_ns = self._now_ns
        levels = self._levels(symbol)
        if kind in ("repeats", "still") and symbol in self._last:
            last_ns, levels = self._last[symbol]
            ts_ns = last_ns if kind == "repeats" else ts_ns
        elif kind == "shallow":
            levels[4 * random.integers(1, 4) :] = np.nan
        elif kind == "faults" and random.random() < 0.5:
            levels[0::4] = levels[1::4] = np.nan
        elif kind == "faults":
            levels[BID_PX] = levels[ASK_PX] + 1
        elif kind == "wild":
            ts_ns += int(random.choice([-_DAY_NS, -SECOND, 2 * _DAY_NS]))
        if kind not in ("faults", "wild"):
            self._last[symbol] = (ts_ns, levels)
        return Books((symbol,), np.zeros(1, np.int32), np.array([ts_ns]), levels[None].copy())

    def _levels(self, symbol):
        self._mid[symbol] += 0.01 * self._random.integers(-1, 2)
        steps = 0.01 * np.arange(1, 11)
        levels = self._random.integers(1, 900, 40).astype(float)
        levels[0::4] = self._mid[symbol] + steps
        levels[2::4] = self._mid[symbol] - steps
        return levels

    def _trade(self, symbol, is_faulty):
        random = self._random
        price = -1.0 if is_faulty else self._mid.get(symbol, 50.0)
        trade = np.array([[price, random.integers(1, 10**6), random.integers(-1, 2)]], float)
        ts_ns = np.array([self._now_ns])
        return Books((symbol,), np.zeros(1, np.int32), ts_ns, np.full((1, 40), np.nan), trade=trade)


class Scenario:
    """One seed. Each draws only some of the kinds of rows and actions, so that those come often."""

    def __init__(self, path, seed, kinds=ROWS, actions=ACTIONS, samples=SAMPLES):
        self.path = path / "store"
        self.seed = seed
        self.random = random = np.random.default_rng(seed)
        self.sample = samples[seed % len(samples)]
        self.kinds = [kind for kind in kinds if random.random() < 0.5] or ["trades"]
        self.kinds += ["mixed"] * int(random.choice([0, 1, 4]))
        is_resending = "resent" in self.kinds
        if is_resending:  # among wild stamps, a resend cannot always be told from new books
            self.kinds = [kind for kind in self.kinds if kind != "wild"] or ["trades"]
        self.actions = ["commit", *(action for action in actions if random.random() < 0.6)]
        self.done = []
        self.has_expired = False
        self.steps = []  # of the unbroken engine
        self.rejected = Counter()  # by it
        self._feed = Feed(random, 0 if is_resending else int(random.choice([0, _DAY_NS])))
        self._topics = {"books": Books.empty(), "other": Books.empty()}
        self._topic = "books"  # the one that is read
        self._fresh = Books.empty()  # the topic without what was sent again
        self._reference = engine(sample=self.sample, serves_once="wild" in self.kinds)
        self._referred = 0  # how many of the fresh rows it has had
        self._remembered = 0  # the daemon no longer knows the fresh rows before this one
        self._stack = ExitStack()

    def play(self, operations):
        with self._stack:
            self._open()
            for _ in range(operations):
                if self.random.random() < 0.6:
                    self._send(str(self.random.choice(self.kinds)))
                else:
                    self.done.append(str(self.random.choice(self.actions)))
                    getattr(self, f"_{self.done[-1]}")()
            self._refer()
            self._status()
            self.run.release()

    def _open(self):
        given = {"sample": self.sample, "adapt": False, "commit_seconds": 600}
        self.run = self._stack.enter_context(
            live(self.path, swapping(0.02), (self._topic,), **given)
        )
        self._serve()

    def _send(self, kind):
        if kind == "resent":
            count = int(self.random.choice([2, 5, 40, 500]))
            rows = recognisable(self._fresh[self._remembered :][-count:])
        else:
            rows = self._feed.stretch(kind)
        names = {rows.symbols[number] for number in rows.symbol_id}
        if arriving := names - self.run.partition().served:
            self._refer()
            self._reference.open_run(arriving & self._reference.slot_of.keys())
        if kind != "resent":
            self._fresh = concat([self._fresh, rows])
        self.done.append(f"{kind}:{len(rows)}")
        self._topics[self._topic] = concat([self._topics[self._topic], rows])
        self._serve()

    def _serve(self):
        unread = self._topics[self._topic][max(self.run.partition().position.next_offset, 0) :]
        for batch in cut(unread, self.random, most=self.random.choice([1, 3, 50])):
            self.run.serve(_as_decoded(batch))
        while self.run.partition().newcomers.blocked:
            self._commit()

    def _refer(self):
        step, sequenced = self._reference.process(self._fresh[self._referred :])
        self._referred = len(self._fresh)
        self.steps.append(step)
        self.rejected.update(REASONS[each] for each in sequenced.reasons if each >= REJECTED)

    def _commit(self):
        self.run.settle()

    def _restart(self):
        self.run.release()
        self._crash()

    def _crash(self):
        self._stack.close()
        self._open()

    def _move(self):
        """The topic is renamed, and each symbol takes its state along with its next row."""
        self.run.release()
        self._topic = "other" if self._topic == "books" else "books"
        self._crash()

    def _ask(self, action):
        """Ask for one symbol, and let the unbroken engine follow the verdict."""
        if served := sorted(self.run.partition().served):
            symbol = str(self.random.choice(served))
            self._commit()
            self._refer()
            submit(self.run.daemon, action, symbol)
            self._commit()
            record = self.run.partition().record(symbol)
            if record is None:
                self._reference.forget([symbol])
                self._remembered = len(self._fresh)
            elif record.model != self._reference.model_of(symbol):
                model = self.run.daemon.store.load(record.model)
                self._reference.swap(symbol, model if model.card.base else None)

    def _adapt(self):
        self._ask("adapt")

    def _rollback(self):
        self._ask("rollback")

    def _forget(self):
        self._ask("forget")

    def _base(self):
        base = random_model(Spec())  # which has no horizons and no use for trades
        if horizons := str(self.random.choice(["", "1s", "250ms,2s", "1s,5s"])):
            base = with_horizons(streamer.load_model(), parse_horizons(horizons))
        if base.id != self._reference.base.id:
            self._refer()
            bases.install(self.run.daemon.store, base)
            self._commit()
            self._reference.set_base(base)

    def _compact(self):
        compaction.compact(self.run.daemon.store, self.run.partition().committer.log, set())

    def _expire(self):
        store = self.run.daemon.store
        size = sum(file.size for each in store.manifests() for file in each.files.values())
        policy = Policy((), 30, "all", keep_gb=size * self.random.random() / 1e9)
        expiry = Expiry(store, partial(stored_symbols, store))
        files = expiry.expired_files(store.manifests(), policy)
        if files := [file for file in files if file.partition == self.run.partition().name]:
            self.run.partition().committer.log.replace_files(files)
            self.has_expired = True

    def _lost(self):
        self._refer()
        self._reference.open_run(self.run.partition().served)
        self.run.serve(Books.empty(), lost=True)
        self._commit()

    def _status(self):
        self._refer()
        observer = Observer(self.run.daemon)
        status = observer.status()
        msgspec.json.encode([status, observer.overview(None, "", None, "gain", True)])
        generate_latest(registry(self.run.daemon))
        for each in status.symbols:
            assert each.events <= self._reference.next_seq(each.symbol)

    def wanted(self, table):
        parts = [records.stored_tables([step])[table] for step in self.steps]
        return _by_symbol(parts)

    def check_rows(self):
        """The store has the unbroken engine's rows, or after an expiry some of them."""
        store = Store.existing(self.path)
        for table in TABLES:
            got = _by_symbol(list(store.scan(table)))
            wanted = self.wanted(table)
            assert got.keys() <= wanted.keys(), table
            for symbol, rows in wanted.items():
                own = got.get(symbol, rows[:0])
                if self.has_expired:
                    key = "size" if table == "trades" else "seq"  # trades may share a `seq`
                    rows = rows.filter(pc.is_in(rows[key], own[key].combine_chunks()))
                if table == "trades" and "move" in self.done:  # which keeps only this much order
                    own, rows = (each.sort_by(_TRADE_ORDER) for each in (own, rows))
                _assert_same(own, rows, f"{table} of {symbol}")
        if not self.has_expired and "resent" not in self.kinds:
            rejects = [row for each in store.scan("rejects") for row in each["reason"].to_pylist()]
            assert Counter(rejects) == self.rejected

    def check_store(self):
        store = Store.existing(self.path)
        for each in (store, copy_store(store, self.path.with_name("copy"), fork=True)):
            problems = verify(each, partial(stored_symbols, each)).problems
            assert not problems, problems

    def check_as_input(self):
        """A replay is given each book and trade once, and each symbol's in their order."""
        store = Store.existing(self.path)
        rows = concat(list(merge(streams_at(self.path))))
        names = np.array(rows.symbols, object)[rows.symbol_id]
        for table, is_own in (("journal", ~rows.is_trade), ("trades", rows.is_trade)):
            assert Counter(names[is_own]) == store.count_rows(table)
        for symbol in set(names):
            own = rows[names == symbol]
            is_in_order = np.diff(2 * own.seq + ~own.is_trade) >= 0
            if "move" in self.done:  # partitions are merged by time, and only then by `seq`
                is_in_order |= np.diff(own.ts_ns) != 0
            assert is_in_order.all(), symbol

    def check_histories(self):
        """The trainer reads the journal's books, with the trades that precede them."""
        store = Store.existing(self.path)
        journals = _by_symbol(list(store.scan("journal")))
        trades = _by_symbol(list(store.scan("trades")))
        for symbol in "ABCT":
            lookback = Lookback(symbol, range(10**6), 30, 2**62)
            history = latest_days(store, lookback, self._reference.base.spec)
            assert (history is None) == (symbol not in journals)
            if history and len(history.ts_ns) == len(journals[symbol]):
                seqs = journals[symbol]["seq"].to_numpy()
                count = np.isin(trades[symbol]["seq"], seqs).sum() if symbol in trades else 0
                assert len(history.trades or ()) == count * self._reference.base.spec.has_context

    def check_scores(self):
        store = Store.existing(self.path)
        joined = streamer.joined_outcomes(self.path)
        assert len(joined) == sum(store.count_rows("predictions").values())
        if not self.has_expired:
            labelled = len(joined) - joined["label"].null_count
            assert labelled == sum(store.count_rows("outcomes").values())
        for as_json in (False, True):
            show_scores(self.path, as_json)
        for symbol in store.symbols():
            recent_scores(store, symbol)
            recent_peers(store, symbol)

    def check_report(self):
        store = Store.existing(self.path)
        page = render(Report(store, None, Terms()))
        assert "nan" not in page.lower().replace(">", " ").replace("<", " ").split()
        with suppress(StreamerError):  # which says that there is nothing to compare
            compare([str(self.path), str(self.path.with_name("copy"))])

    def check_following(self):
        with streamer.Forecaster.follow(self.path) as forecaster:
            for symbol in "ABCT":
                for second in range(12):
                    size = 1.0 + second
                    ts_ns = START + second * SECOND
                    made = forecaster.update(symbol, ts_ns, [(99.0, size)], [(101.0, 1.0)])
                if made and symbol in self._reference.slot_of:
                    assert made.model == self._reference.model_of(symbol)
                    assert np.isfinite(made.p_up)

    def checks(self):
        return [
            *(self.check_rows, self.check_store, self.check_as_input, self.check_histories),
            *(self.check_scores, self.check_report, self.check_following),
        ]


def recognisable(rows):
    """Leave out a symbol's books, or trades, that all have one stamp. Sent again, they look new."""
    stream = 2 * rows.symbol_id + rows.is_trade
    is_sound = rows.levels[:, BID_PX] <= rows.levels[:, ASK_PX]
    if rows.trade is not None:
        is_sound |= rows.trade[:, TRADE_PRICE] > 0
    sound = np.where(is_sound, stream, -1)
    spread = [each for each in set(sound) if np.ptp(rows.ts_ns[sound == each])]
    return rows[np.isin(stream, spread)]


def _as_decoded(books):
    """A decoder gives only the optional columns that some row of the batch needs."""
    if not books.is_trade.any():
        books = replace(books, trade=None)
    if books.recorded_ns is not None and (books.recorded_ns == NO_TIME).all():
        books = replace(books, recorded_ns=None)
    return books


def _by_symbol(parts):
    if not parts:
        return {}
    table = pa.concat_tables(parts, promote_options="default")
    names = table["symbol"].unique().to_pylist()
    return {name: table.filter(pc.field("symbol") == name) for name in names}


def _assert_same(got, wanted, what):
    assert len(got) == len(wanted), f"{what}: {len(got)} rows, not {len(wanted)}"
    for name in sorted({*got.column_names, *wanted.column_names}):
        one, other = (
            each[name].to_pylist() if name in each.column_names else [None] * len(each)
            for each in (_plain_times(got), _plain_times(wanted))
        )
        if name.startswith(("p_", "expected_bps_", "sigma_bps_")):
            one, other = (np.array(each, float) for each in (one, other))
            assert np.allclose(one, other, 0, 1e-4, equal_nan=True), f"{what}: {name}"
        else:
            assert one == other, f"{what}: {name}"


def _plain_times(table):
    return table.cast(
        pa.schema(
            field.with_type(pa.int64()) if pa.types.is_timestamp(field.type) else field
            for field in table.schema
        )
    )
