"""Writes the dashboards: python deploy/grafana/build.py"""

from pathlib import Path

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from panels import (
    by,
    confusion,
    figure,
    graph,
    label_value,
    link,
    listing,
    macro_f1,
    menu,
    model_changes,
    of_job,
    query,
    rate,
    select,
    timeline,
)

# Between backticks PromQL takes quotes and backslashes as they are, so the menu need only leave
# out names that hold a backtick.
OWN = "symbol=`${symbol:raw}`"
HORIZON = 'horizon="$horizon"'
SERVED = 'forecaster="served"'
DAEMON = "http://127.0.0.1:8470"
AILING = 'state=~"disconnected|no_book|silent|lagging"'
EXPECTED = "The change of the mid that the model expects. A basis point (bp) is 0.01% of the mid."
WIDTH = "sigma_bps: the standard deviation of the move around the expected one."
QUALITY = "Of the latest prediction: ok, or why not to lean on it."
R2 = "The share of the mid's squared moves that the forecast explains. 0 is as good as no move."


def board(title, uid, rows, *matchers):
    built = dashboard.Dashboard(title).uid(uid).tags(["lob-streamer"]).timezone("utc").readonly()
    built.refresh("10s").time("now-1h", "now").tooltip(models.DashboardCursorSync.CROSSHAIR)
    window = dashboard.CustomVariable("window").label("Score window").values("1m,5m,30m,2h,1d")
    daemon = dashboard.TextBoxVariable("daemon").label("Status page").default_value(DAEMON)
    horizon = menu("horizon", "Horizon", of_job("label_values(streamer_move_r2, horizon)"))
    for variable in (
        dashboard.DatasourceVariable("source").label("Prometheus").type("prometheus"),
        menu("job", "Store (job)", "label_values(streamer_build_info, job)"),
        horizon.current(models.VariableOption(True, "1s", "1s")),
        window.current(models.VariableOption(True, "5m", "5m")),
        daemon.current(models.VariableOption(True, DAEMON, DAEMON)),
    ):
        built.with_variable(variable)
    built.annotation(model_changes("Swaps", "green", 'outcome="swapped"', *matchers))
    others = model_changes("Rollbacks and withdrawals", "red", 'outcome!="swapped"', *matchers)
    built.annotation(others)
    for name, panels in rows.items():
        built.with_row(dashboard.Row(name))
        for each in panels:
            built.with_panel(each)
    return built


def class_scores(*matchers):
    shares = f"sum by (label) ({confusion('$window', *matchers, SERVED)})"
    whole_range = macro_f1("$__range", *matchers)
    return [
        figure("Macro-F1 over the time range", "percentunit", whole_range, "{{forecaster}}")
        .height(8)
        .decimals(1),
        graph(
            "Macro-F1",
            "percentunit",
            query(macro_f1("$window", *matchers), "{{forecaster}}"),
            about="Of the labels that arrived in each window, whichever model served. "
            "Naive repeats the newest label.",
            width=12,
        ),
        graph("Class mix", "percentunit", query(f"{shares} / scalar(sum({shares}))", "{{label}}")),
    ]


def last_verdicts(*matchers, **size):
    newest = f"topk by (symbol) (1, {select('last_verdict_timestamp_seconds', *matchers)})"
    expression = f"1000 * max by (symbol, trigger, outcome, reason) ({newest})"
    return listing("Last verdict", "dateTimeFromNow", expression, "decided", **size)


def signals(*matchers):
    states = f"max by (symbol, signal, state) ({select('signal_state', *matchers)})"
    about = "The desk's own signals. One that has stopped counts for nothing."
    return listing("Your signals", "bool_yes_no", states, "now", about, 8).no_value("None")


def attention_row():
    def count(title, expression, width=4):
        return figure(title, "none", f"sum({expression})", red_from=1, width=width)

    def flagged(flag):
        return select("flagged_symbols", f'flag="{flag}"')

    # With no daemon left to scrape, StreamerDown belongs to no job.
    no_daemon = '{__name__="ALERTS", alertname="StreamerDown", job="", alertstate="firing"}'
    alerts = f'ALERTS{{alertstate="firing"}} or {no_daemon}'
    outages = "1000 * min by (instance, cause) (streamer_outage_start_timestamp_seconds)"
    states = f'label_replace({select("symbol_state", AILING)}, "flag", "$1", "state", "(.*)")'
    ailing = f"max by (symbol, flag, instance) ({states} or streamer_symbol_flag)"
    return [
        label_value("Alerts", alerts, "alertname", width=12, red_from=1).no_value("None fires"),
        listing("Outages", "dateTimeAsIso", outages, "since", height=4).no_value("None"),
        count("Replicas gone", "1 - up", width=6),
        count("Replicas without the feed", "1 - streamer_connected", width=6),
        figure("Symbols live", "none", 'sum(streamer_symbols{state="live"})', width=6),
        count("Silent, lagging or cut off", select("symbols", AILING), width=6),
        count("Feed late", flagged("late")),
        count("Worse than the base", flagged("worse_than_base")),
        count("Trades stopped", flagged("trades_stopped")),
        count("Signal stopped", flagged("signal_stopped")),
        count("Clock off", flagged("clock_off")),
        figure("Pinned", "none", f"sum({flagged('pinned')})", width=4),
        listing("Symbols that need attention", "bool_yes_no", ailing, "now").no_value("None"),
        listing("Replicas", "bool_yes_no", "max by (instance) (up)", "answers"),
    ]


def feed_row():
    buckets = f"sum by (le) ({rate('prediction_seconds_bucket')})"
    quantiles = [
        query(f"histogram_quantile({share}, {buckets})", f"p{100 * share:g}")
        for share in (0.5, 0.99, 0.999)
    ]
    events = query(f"sum({rate('events_total')})", "events")
    rejects = query(f"sum({rate('rejects_total')})", "all")
    graphs = [
        graph("Events", "suffix: /s", events, by("reason", rate("dropped_total"))),
        graph("Lag", "suffix: messages", by("partition", "streamer_lag_messages", "max")),
        graph("Symbols by state", "suffix: symbols", by("state", "streamer_symbols > 0")),
        graph(
            "Time to a prediction",
            "s",
            *quantiles,
            about="From an event's arrival in the process. Estimated from buckets.",
        ),
        graph(
            "Behind",
            "s",
            by("partition", "streamer_behind_seconds", "max"),
            about="0 while under five seconds.",
        ),
        graph(
            "Rejects",
            "suffix: /s",
            rejects,
            by("reason", f"{rate('rejects_total')} > 0"),
            about="The status page has their symbols and examples.",
        ),
    ]
    return [each.min(0) for each in graphs]


def move_row():
    r2 = select("move_r2", HORIZON)
    served, base = (
        f"max by (symbol) ({select('move_r2', HORIZON, f'forecaster=`{name}`')})"
        for name in ("served", "base")
    )
    expected = f"max by (symbol) ({select('expected_move_bps', HORIZON)})"
    sigma = f"max by (symbol) ({select('sigma_bps', HORIZON)})"
    mean_r2 = by("forecaster", r2, "avg")
    return [
        listing("Latest expected move", "suffix: bp", expected, "expected", EXPECTED, 8).decimals(
            3
        ),
        listing("Its width", "suffix: bp", sigma, "sigma", WIDTH, 8).decimals(3),
        graph(
            "Symbols by quality",
            "suffix: symbols",
            by("quality", "streamer_quality"),
            about=QUALITY,
        ),
        graph("R², mean over symbols", "percentunit", mean_r2, about=R2),
        listing("R² less the base's", "percentunit", f"{served} - {base}", "R²", R2, 8),
        signals(),
    ]


def pooled_row():
    served, base = (
        macro_f1("$__range", 'symbol!=""', f'forecaster="{name}"', by="symbol")
        for name in ("served", "base")
    )
    gain = f"100 * ({served} - {base})"
    drift = query("topk(5, max by (symbol) (streamer_input_drift_ratio))", "{{symbol}}")
    return [
        *class_scores(),
        listing("Served less base", "suffix: points", gain, "macro-F1", "Over the time range."),
        graph("Input drift, the five largest", "suffix: σ", drift, width=12),
    ]


def adaptation_row():
    ages = "streamer_model_age_seconds"
    for label, metric in (("model", "model_info"), ("state", "symbol_state")):
        ages += f" * on (job, instance, symbol) group_left ({label}) streamer_{metric}"
    verdicts = 'increase(streamer_verdicts_total{outcome!="skipped"}[$window])'
    waiting = query("sum(streamer_adaptation_waiting_symbols)", "all")
    due = figure("Next adaptation in", "s", "min(streamer_next_adaptation_seconds)", width=3)
    paused = figure("Paused", "bool_yes_no", "max(streamer_adaptation_paused)", red_from=1, width=3)
    return [
        listing("Models", "s", f"max by (symbol, model, state, instance) ({ages})", "serving for"),
        last_verdicts(),
        due.no_value("off").height(8),
        paused.height(8),
        graph("Verdicts in the score window", "suffix: verdicts", by("outcome", verdicts), width=6),
        graph("Waiting for a verdict", "suffix: symbols", waiting, width=6),
        graph(
            "Oldest open request",
            "s",
            query("max(streamer_oldest_request_seconds)", "age"),
            width=6,
        ),
    ]


def resource_row():
    cpu = by("instance", rate("process_cpu_seconds_total"))
    memory = by("instance", "streamer_process_resident_memory_bytes")
    waiting = by("instance", "streamer_commit_wait_seconds")
    free = query("min(streamer_disk_free_bytes)", "free")
    graphs = [
        graph("CPU of the serving process", "suffix: cores", cpu, width=6),
        graph("Its memory", "bytes", memory, width=6),
        graph("Oldest unfinished commit", "s", waiting, width=6),
        graph("Free on the store's disk", "bytes", free, about="Not on S3.", width=6),
    ]
    return [each.min(0) for each in graphs]


def overview():
    rows = {
        "What needs attention": attention_row(),
        "Expected move, $horizon ahead": move_row(),
        "Feed": feed_row(),
        "Classes, all symbols pooled": pooled_row(),
        "Adaptation": adaptation_row(),
        "Resources": resource_row(),
    }
    built = board("lob-streamer", "lob-streamer", rows)
    built.link(link("Status page", "${daemon:raw}/"))
    return built.link(link("By symbol", "/d/lob-streamer-symbol?${job:queryparam}"))


def symbol_now_row():
    def own(metric):
        return f"max({select(metric, OWN)})"

    return [
        label_value("State", select("symbol_state", OWN), "state", width=3),
        label_value("Flags", select("symbol_flag", OWN), "flag", width=3).no_value("None"),
        label_value("Replica", select("symbol_state", OWN), "instance"),
        label_value("Model", select("model_info", OWN), "model", width=5),
        figure("Serving for", "s", own("model_age_seconds"), width=3),
        figure("A label takes", "s", own("horizon_seconds"), width=3),
        figure("Books after trades by", "s", own("clock_offset_seconds"), width=3).no_value("?"),
        last_verdicts(OWN, width=24, height=4),
    ]


def symbol_move_row():
    def by_horizon(metric, *matchers):
        return by("horizon", select(metric, OWN, *matchers), "max")

    r2 = by("forecaster", select("move_r2", OWN, HORIZON), "max")
    about = f"{R2} Recent, and begun again when the model changes."
    expected = f"max({select('expected_move_bps', OWN, HORIZON)})"
    sigma = f"max({select('sigma_bps', OWN, HORIZON)})"
    band = [
        query(expected, "expected"),
        query(f"{expected} + {sigma}", "plus the width"),
        query(f"{expected} - {sigma}", "less the width"),
    ]
    sampled = "One forecast for each scrape. The status page shows what then happened."
    return [
        graph("Mid", "locale", query(f"max({select('mid_price', OWN)})", "mid")),
        graph(
            "Expected move, $horizon ahead",
            "suffix: bp",
            *band,
            about=f"{EXPECTED} {WIDTH} {sampled}",
        ),
        signals(OWN),
        timeline("Quality", select("quality", OWN), "quality").description(QUALITY).span(24),
        graph("R², $horizon ahead", "percentunit", r2, about=about, width=6),
        graph(
            "Error ÷ width",
            "suffix: ×",
            by_horizon("width_error_sigmas"),
            about="1 where the width is right, and above 1 where it is too narrow.",
            width=6,
        ),
        graph("Correlation", "percentunit", by_horizon("move_correlation", SERVED), width=6),
        graph(
            "Slope",
            "suffix: ×",
            by_horizon("move_slope", SERVED),
            about="Of the real move on the expected one. 1 is honest in size.",
            width=6,
        ),
    ]


def symbol_class_row():
    cells = confusion("$__range", OWN, SERVED)
    shares = f"sum by (label, call) ({cells}) / scalar(sum({cells}))"
    losses = by("forecaster", select("recent_log_loss_nats", OWN), "max")
    drift = query(f"max({select('input_drift_ratio', OWN)})", "drift")
    return [
        *class_scores(OWN),
        graph("Recent log-loss", "suffix: nats", losses),
        graph("Input drift", "suffix: σ", drift).min(0),
        listing("Confusion over the time range", "percentunit", shares, "share", width=8),
    ]


def symbol_feed_row():
    events = query(f"sum({rate('symbol_events_total', OWN)})", "events")
    trades = query(f"sum({rate('symbol_trades_total', OWN)})", "trades")
    quiet = query(f"max({select('symbol_quiet_seconds', OWN)})", "quiet")
    return [
        graph("Events and trades", "suffix: /s", events, trades, width=12).min(0),
        graph("Trading time without an event", "s", quiet, width=12).min(0),
        timeline("States", select("symbol_state", OWN), "state"),
        timeline("Models", select("model_info", OWN), "model"),
    ]


def symbol():
    rows = {
        "Forecast": symbol_move_row(),
        "Now": symbol_now_row(),
        "Classes": symbol_class_row(),
        "Feed": symbol_feed_row(),
    }
    names = menu("symbol", "Symbol", of_job("label_values(streamer_symbol_state, symbol)"))
    built = board("lob-streamer: symbol", "lob-streamer-symbol", rows, OWN)
    built.with_variable(names.regex("/^[^`]+$/"))
    adapt = link("Adapt now", "${daemon:raw}/?symbol=${symbol:percentencode}#adapt")
    built.link(adapt.target_blank(True))
    return built.link(link("Overview", "/d/lob-streamer?${job:queryparam}"))


def as_json(builder):
    built = builder.build()
    for number, each in enumerate(built.panels, 1):
        each.id_val = number
    for each in (*built.links, *built.annotations.list_val):
        each.placement = None  # the SDK's default hides them in a menu
    return JSONEncoder(sort_keys=True, indent=1).encode(built) + "\n"


def dashboards():
    """Each file's name and text."""
    return {"overview.json": as_json(overview()), "symbol.json": as_json(symbol())}


if __name__ == "__main__":
    for name, text in dashboards().items():
        (Path(__file__).parent / "dashboards" / name).write_text(text, encoding="utf-8")
