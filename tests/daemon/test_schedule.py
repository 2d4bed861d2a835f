from datetime import datetime

import numpy as np
import pytest

from replay.market.hours import Market
from streamer.schedule import Schedule
from streamer.settings.daemon import AdaptationSettings


def ns(text):
    return int(datetime.fromisoformat(text).timestamp()) * 10**9


@pytest.mark.parametrize(
    ("cron", "zone", "times"),
    [
        ("0 0 * * *", "UTC", ["2026-01-01T00:00Z", "2026-01-02T00:00Z"]),
        ("@daily", "UTC", ["2026-01-01T00:00Z", "2026-01-02T00:00Z"]),
        ("@WEEKLY", "UTC", ["2026-01-01T00:00Z", "2026-01-04T00:00Z"]),
        ("0 */24 * * *", "UTC", ["2026-01-01T00:00Z", "2026-01-02T00:00Z"]),
        ("*/60 * * * *", "UTC", ["2026-01-01T00:00Z", "2026-01-01T01:00Z"]),
        (
            "0 0 1 jan-dec/3 *",
            "UTC",
            ["2026-01-01T00:00Z", "2026-04-01T00:00Z", "2026-07-01T00:00Z", "2026-10-01T00:00Z"],
        ),
        ("0 0 1 dec-jan *", "UTC", ["2026-01-01T00:00Z", "2026-12-01T00:00Z", "2027-01-01T00:00Z"]),
        (
            "0 0 * * mon-fri/2",
            "UTC",
            ["2026-01-01T00:00Z", "2026-01-02T00:00Z", "2026-01-05T00:00Z"],
        ),
        ("0 6 * * 1-5", "UTC", ["2026-01-02T00:00Z", "2026-01-02T06:00Z", "2026-01-05T06:00Z"]),
        ("0 6 * * 0", "UTC", ["2026-01-01T00:00Z", "2026-01-04T06:00Z"]),
        ("0 6 * * 7", "UTC", ["2026-01-01T00:00Z", "2026-01-04T06:00Z"]),
        (
            "0 6 * * sat-SUN",
            "UTC",
            ["2026-01-01T00:00Z", "2026-01-03T06:00Z", "2026-01-04T06:00Z", "2026-01-10T06:00Z"],
        ),
        ("0 0 2 * mon", "UTC", ["2026-01-01T00:00Z", "2026-01-02T00:00Z", "2026-01-05T00:00Z"]),
        ("*/20 * * * * *", "UTC", ["2026-01-01T00:00:01Z", "2026-01-01T00:00:20Z"]),
        (
            "30 1 * * *",
            "America/New_York",
            ["2026-11-01T00:00Z", "2026-11-01T01:30-04:00", "2026-11-02T01:30-05:00"],
        ),
        (
            "30 * * * *",
            "America/New_York",
            ["2026-11-01T01:00-04:00", "2026-11-01T01:30-04:00", "2026-11-01T01:30-05:00"],
        ),
        (
            "30 2 * * *",
            "America/New_York",
            ["2026-03-08T00:00Z", "2026-03-08T03:30-04:00", "2026-03-09T02:30-04:00"],
        ),
    ],
)
def test_each_firing_follows_the_one_before_as_in_crontab(cron, zone, times):
    assert [Schedule(cron, zone).after(ns(time)) for time in times[:-1]] == [
        ns(time) for time in times[1:]
    ]


@pytest.mark.parametrize(
    ("cron", "cause"),
    [
        ("daily", "is not cron"),
        ("@reboot", "is not cron"),
        ("61 * * * *", "'61' is not a minute from 0 to 59"),
        ("*/0 * * * *", "is not a minute"),
        ("* 20-4 * * *", "does not rise"),
        ("* * * * 8", "'8' is not a weekday"),
        ("* * * * someday", "a name such as mon"),
        ("0 0 30 2 *", "never fires"),
    ],
)
def test_wrong_cron_is_refused(cron, cause):
    with pytest.raises(ValueError, match=cause):
        AdaptationSettings(schedule=cron)


@pytest.mark.parametrize(
    ("market", "time", "day", "is_open"),
    [
        (
            Market("*", "America/New_York", "09:30-16:00", "mon-fri"),
            "2026-01-05T14:30Z",
            "2026-01-05",
            True,
        ),
        (
            Market("*", "America/New_York", "09:30-16:00", "mon-fri"),
            "2026-07-06T20:00Z",
            "2026-07-06",
            False,
        ),
        (
            Market("*", "America/New_York", "09:30-16:00", "mon-fri"),
            "2026-01-04T15:00Z",
            "2026-01-04",
            False,
        ),
        (
            Market("*", "Asia/Tokyo", "09:00-11:30,12:30-15:00"),
            "2026-01-05T03:00Z",
            "2026-01-05",
            False,
        ),
        (
            Market("*", "America/Chicago", "17:00-16:00", "mon-fri"),
            "2026-01-04T23:30Z",
            "2026-01-05",
            True,
        ),
        (
            Market("*", "America/Chicago", "17:00-16:00", "mon-fri"),
            "2026-01-09T23:30Z",
            "2026-01-10",
            False,
        ),
        (Market("*", "UTC", "09:00-00:00", "mon-fri"), "2026-01-09T23:30Z", "2026-01-09", True),
    ],
)
def test_trading_days_and_hours(market, time, day, is_open):
    days, opened = market.calendar(np.array([ns(time)]))
    assert (str(days.astype("datetime64[D]")[0]), opened[0]) == (day, is_open)
