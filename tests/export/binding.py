"""The exported library through ctypes, with the calls of a Forecaster."""

import ctypes as c
import os
import subprocess

import numpy as np

from adapters.conditions import QUALITIES
from adapters.spec import CLASSES
from streamer.export.calls import CODES, PREDICTION

_TICK = (c.c_void_p, c.c_int, c.c_int64)
_CALLS = {
    "open": (c.c_void_p, c.c_char_p),
    "symbol": (c.c_int, c.c_void_p, c.c_char_p),
    "update": (c.c_int, *_TICK, c.c_void_p, c.c_int, c.c_void_p, c.c_int, c.c_void_p),
    "trade": (c.c_int, *_TICK, c.c_double, c.c_double, c.c_int),
    "signal": (c.c_int, *_TICK, c.c_char_p, c.c_double),
    "gap": (c.c_int, c.c_void_p, c.c_int),
    "save": (c.c_int, c.c_void_p, c.c_char_p),
    "reload": (c.c_int, c.c_void_p, c.c_char_p),
    "close": (None, c.c_void_p),
    "error": (c.c_char_p,),
}


class Handle:
    def __init__(self, library, path):
        self.c = c.CDLL(str(library))
        for name, (result, *arguments) in _CALLS.items():
            call = getattr(self.c, f"lob_{name}")
            call.restype, call.argtypes = result, arguments
        self.lob = self.c.lob_open(os.fsencode(path))
        if not self.lob:
            raise OSError(self.c.lob_error().decode())
        self.reason = None
        self._out = np.zeros(1, PREDICTION)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.c.lob_close(self.lob)

    def update(self, symbol, ts_ns, bids, asks):
        """The prediction's values, in the order of Python's fields."""
        bids, asks = np.ascontiguousarray(bids, float), np.ascontiguousarray(asks, float)
        sides = (bids.ctypes.data, len(bids), asks.ctypes.data, len(asks))
        if not self._tick("update", symbol, ts_ns, *sides, self._out.ctypes.data):
            return None
        name, *head, _, expected, sigma, down, flat, up, call, quality, horizons, model = (
            self._out.item()
        )
        texts = (CLASSES[call + 1], bytes(model).rstrip(b"\0").decode())
        moves = (*expected[:horizons].tolist(), *sigma[:horizons].tolist())
        return (
            c.string_at(name).decode(),
            *head,
            down,
            flat,
            up,
            *texts,
            *moves,
            QUALITIES[quality],
        )

    def trade(self, symbol, ts_ns, price, size, side):
        return self._tick("trade", symbol, ts_ns, price, size, side)

    def signal(self, symbol, ts_ns, name, value):
        return self._tick("signal", symbol, ts_ns, name.encode(), value)

    def gap(self, symbol):
        self._tick("gap", symbol)

    def save(self, path):
        self._with_file(self.c.lob_save, path)

    def reload(self, path):
        self._with_file(self.c.lob_reload, path)

    def _tick(self, call, symbol, *arguments):
        number = self.c.lob_symbol(self.lob, symbol.encode())
        code = getattr(self.c, f"lob_{call}")(self.lob, number, *arguments)
        self.reason = CODES[code] if code else None
        return not code

    def _with_file(self, call, path):
        if call(self.lob, os.fsencode(path)):
            raise OSError(self.c.lob_error().decode())


def results(forecaster, rows):
    """For each row, a prediction's values, or the reason for none. It takes a Handle too."""
    found = []
    is_trade, is_signal = rows.is_trade, rows.is_signal
    for row, ts_ns in enumerate(rows.ts_ns.tolist()):
        event = (rows.symbols[rows.symbol_id[row]], ts_ns)
        prediction = None
        if rows.after_loss is not None and rows.after_loss[row]:
            forecaster.gap(event[0])
        if is_signal[row]:
            forecaster.signal(*event, rows.signal[row].decode(), rows.trade[row, 0])
        elif is_trade[row]:
            forecaster.trade(*event, *rows.trade[row, :2].tolist(), int(rows.trade[row, 2]))
        else:
            levels = rows.levels[row].reshape(10, 4)
            prediction = forecaster.update(*event, levels[:, 2:], levels[:, :2])
        if prediction and not isinstance(prediction, tuple):
            prediction = tuple(getattr(prediction, name) for name in prediction.__struct_fields__)
        found.append(prediction or str(forecaster.reason).partition(":")[0])
    return found


def assert_same(got, wanted):
    """Exact but for the rounding of floats, as the two are compiled apart."""
    assert len(got) == len(wanted)
    assert [each for each in got if isinstance(each, str)] == [
        each for each in wanted if isinstance(each, str)
    ]
    predictions = ([each for each in side if isinstance(each, tuple)] for side in (got, wanted))
    for one, other in zip(*(zip(*side, strict=True) for side in predictions), strict=True):
        if isinstance(one[0], float):
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)
        else:
            assert one == other


def built(source, folder, out, *flags, compiler="cc"):
    """A C program, linked with the library in this folder."""
    linking = ["-I", folder, "-L", folder, "-llob", f"-Wl,-rpath,{folder}", "-pthread"]
    command = [compiler, "-O2", "-Wall", "-Wextra", "-Werror", source, *flags, *linking, "-o", out]
    subprocess.run(list(map(str, command)), check=True)
    return out
