"""Running the commands in this process, and reading figures off a report."""

import io
import re
from contextlib import chdir, redirect_stdout
from html import unescape

from streamer.cli import app
from streamer.evaluation.page import render
from streamer.evaluation.report import Report
from streamer.evaluation.taker import Terms
from streamer.store.store import Store


def run(*arguments, cwd="."):
    """What the command prints."""
    with chdir(cwd), redirect_stdout(io.StringIO()) as printed:
        app(list(map(str, arguments)), standalone_mode=False)
    return printed.getvalue()


def report(path, symbol=None, **terms):
    store = Store.existing(path)
    return render(Report(store, symbol, Terms(**terms)))


def rows_of(page, name):
    """The cells of each row of a table, without the small print."""
    body = re.search(rf'<table[^>]* id="{name}">.*?</thead>(.*?)</table>', page, re.S)[1]
    return [
        [unescape(cell).strip() for cell in re.findall(r"<t[dh]\b[^>]*>([^<]*)", row)]
        for row in body.split("<tr")[1:]
    ]


def table(page, name):
    """Each row's cells, by its first."""
    return {first: rest for first, *rest in rows_of(page, name)}


def words(page, name):
    """The text of the element with this id, on one line."""
    inside = re.search(rf'<(\w+)[^>]* id="{name}">(.*?)</\1>', page, re.S)[2]
    return " ".join(unescape(re.sub(r"<[^>]*>", "", inside)).split())


def shows(cell, value):
    """Whether the cell is the value, rounded."""
    text = cell.replace("−", "-").replace(",", "").removesuffix(" (thin)").rstrip("%")
    return abs(float(text) - value) <= 0.502 * 10 ** -len(text.partition(".")[2])


def assert_shows(cells, values):
    assert all(shows(*pair) for pair in zip(cells, values, strict=True)), (cells, values)
