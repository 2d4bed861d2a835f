"""Counts the S3 requests of a busy and of an idle partition, with few symbols and with many.

Each case is one daemon on Kafka with default timers. The counts are scaled to a day.
"""

import time
from collections import Counter
from contextlib import ExitStack

from tests import s3
from tests.broker import Broker
from tests.daemons import Daemons
from tests.markets import market
from tests.topics import Topics

SYMBOLS = (5, 500)
BOOKS_A_SECOND = 1_000
SETTLING_SECONDS = 70
BUSY_SECONDS = 320  # four rounds of compaction
IDLE_SECONDS = 120
DOLLARS = {"writes and listings": 0.005 / 1000, "reads": 0.0004 / 1000}  # deletes are free


class Case:
    def __init__(self, symbols, brokers, proxy, daemons):
        seconds = SETTLING_SECONDS + BUSY_SECONDS
        names = [f"S{number}" for number in range(symbols)]
        self.rows = market(names, seconds * BOOKS_A_SECOND // symbols, trades=True)
        self.rows_a_second = len(self.rows) // seconds
        self.proxy = proxy
        self.topics = Topics(brokers)
        flags = [*self.topics.default_flags(), "--no-adapt"]
        self.daemon = daemons.start(*flags, store=s3.new_location(), env=proxy.environment)

    def send_a_second(self):
        self.topics.send(self.rows[self.topics.sent :][: self.rows_a_second])


def counted(cases, seconds, is_busy):
    """Each case's requests in so many seconds, by kind and scaled to a day."""
    for case in cases:
        case.proxy.requests.clear()
    began = time.monotonic()
    for second in range(1, seconds + 1):
        for case in cases if is_busy else ():
            case.send_a_second()
        time.sleep(max(began + second - time.monotonic(), 0))
    scale = 86_400 / (time.monotonic() - began)
    counts = [Counter(kind_of(*each) for each in list(case.proxy.requests)) for case in cases]
    return [{kind: scale * count[kind] for kind in DOLLARS} for count in counts]


def kind_of(method, path):
    if method == "PUT" or "list-type=" in path:
        return "writes and listings"
    return "reads" if method == "GET" else "deletes"


def cost(day):
    return sum(day[kind] * price for kind, price in DOLLARS.items())


def run(folder):
    with ExitStack() as stack:
        broker = stack.enter_context(Broker(folder))
        server = stack.enter_context(s3.Server(folder / "s3"))
        proxies = [stack.enter_context(s3.Proxy(server)) for _ in SYMBOLS]
        daemons = stack.enter_context(Daemons(folder))
        cases = [
            Case(symbols, broker.address, proxy, daemons)
            for symbols, proxy in zip(SYMBOLS, proxies, strict=True)
        ]
        for case in cases:
            case.daemon.ready(300)
        for name, seconds in (("busy", BUSY_SECONDS), ("idle", IDLE_SECONDS)):
            counted(cases, SETTLING_SECONDS, name == "busy")
            few, many = days = counted(cases, seconds, name == "busy")
            for symbols, day in zip(SYMBOLS, days, strict=True):
                kinds = ", ".join(f"{count:,.0f} {kind}" for kind, count in day.items())
                print(f"{name}, {symbols} symbols: {kinds}, ${cost(day):.2f} a day", flush=True)
            assert cost(many) < 1.25 * cost(few)
        for case in cases:
            case.daemon.stop()
