"""Writes the dashboards: python deploy/grafana/build.py"""

from pathlib import Path

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${source}")
# Between backticks PromQL takes quotes and backslashes as they are. The menu leaves out a name with a backtick.
OWN = "symbol=`${symbol:raw}`"
SYMBOL_PAGE = "/d/lob-streamer-symbol?var-symbol=${__value.raw:percentencode}&${__url_time_range}"
DAEMON = "http://127.0.0.1:8470"
TONES = {
    "served": "blue",
    "base": "orange",
    "naive": "text",
    "down": "red",
    "flat": "text",
    "up": "green",
}
SCORES = "Of the labels that arrived in each window. Naive repeats the newest label."


def macro_f1(counts, by="forecaster"):
    """PromQL for macro-F1, from PromQL for confusion counts. A class with no label and no call counts as 0."""
    hits = " or ".join(counts(f'label="{name}", call="{name}"') for name in ("down", "flat", "up"))
    labelled = f"sum by ({by}, label) ({counts()})"
    called = f'label_replace(sum by ({by}, call) ({counts()}), "label", "$1", "call", "(.*)")'
    either = f"({labelled} + on ({by}, label) {called}) > 0"
    return f"sum by ({by}) (2 * sum by ({by}, label) ({hits}) / ({either})) / 3"


def confusion(window, *matchers):
    return lambda *more: (
        f"increase(streamer_confusion_total{{{', '.join((*matchers, *more))}}}[{window}])"
    )


def query(expression, legend=""):
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).legend_format(legend)


def panel(kind, title, queries, about, width, height):
    targets = [each.ref_id(name) for name, each in zip("ABCD", queries, strict=False)]
    return (
        kind.title(title)
        .description(about)
        .datasource(SOURCE)
        .targets(targets)
        .span(width)
        .height(height)
    )


def toned(built):
    for name, tone in TONES.items():
        built.override_by_name(
            name, [models.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": tone})]
        )
    return built


def graph(title, unit, *queries, about="", width=8):
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    tooltip = (
        common.VizTooltipOptions()
        .mode(kinds.TooltipDisplayMode.MULTI)
        .sort(kinds.SortOrder.DESCENDING)
    )
    built = panel(timeseries.Panel(), title, queries, about, width, 8).unit(unit).tooltip(tooltip)
    return toned(built.legend(legend.placement(kinds.LegendPlacement.BOTTOM)))


def figure(title, unit, expression, legend="", about="", width=4, red_from=None):
    steps = [
        models.Threshold(None, "text"),
        *([models.Threshold(red_from, "red")] if red_from else []),
    ]
    built = panel(stat.Panel(), title, [query(expression, legend).instant()], about, width, 4).unit(
        unit
    )
    built.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    return built.graph_mode(kinds.BigValueGraphMode.NONE).reduce_options(
        common.ReduceDataOptions().calcs(["last"])
    )


def name_of(title, expression, legend, width):
    return figure(title, "none", expression, legend, width=width).text_mode(
        kinds.BigValueTextMode.NAME
    )


def listing(title, unit, expression, value, about="", width=12, height=8):
    """A row for each series. A symbol leads to its own dashboard."""
    built = panel(
        table.Panel(),
        title,
        [query(expression).instant().format(PromQueryFormat.TABLE)],
        about,
        width,
        height,
    )
    columns = {
        "excludeByName": {"Time": True},
        "indexByName": {"symbol": 0},
        "renameByName": {"Value": value},
    }
    built.with_transformation(models.DataTransformerConfig(id_val="organize", options=columns))
    built.override_by_name(
        "symbol", [models.DynamicConfigValue("links", [{"title": "Open", "url": SYMBOL_PAGE}])]
    )
    return built.override_by_name(value, [models.DynamicConfigValue("unit", unit)])


def scores(*matchers):
    shares = f"sum by (label) ({confusion('$window', *matchers, 'forecaster=`served`')()})"
    return [
        toned(
            figure(
                "Macro-F1 over the time range",
                "percentunit",
                macro_f1(confusion("$__range", *matchers)),
                "{{forecaster}}",
                width=4,
            ).height(8)
        ).decimals(1),
        graph(
            "Macro-F1",
            "percentunit",
            query(macro_f1(confusion("$window", *matchers)), "{{forecaster}}"),
            about=SCORES,
            width=12,
        ),
        graph(
            "Class mix", "percentunit", query(f"{shares} / scalar(sum({shares}))", "{{label}}")
        ).min(0),
    ]


def last_verdicts(matcher, **size):
    newest = f"topk by (symbol) (1, streamer_last_verdict_timestamp_seconds{{{matcher}}})"
    expression = f"1000 * max by (symbol, trigger, outcome, reason) ({newest})"
    return listing("Last verdict", "dateTimeFromNow", expression, "decided", **size)


def changes(name, colour, *matchers):
    expression = f"1000 * max by (symbol, outcome, model) (streamer_model_change_timestamp_seconds{{{', '.join(matchers)}}})"
    built = (
        dashboard.AnnotationQuery()
        .name(name)
        .datasource(SOURCE)
        .enable(True)
        .icon_color(colour)
        .expr(expression)
    )
    return (
        built.use_value_for_time(True)
        .step("10s")
        .title_format("{{outcome}}")
        .text_format("{{model}}")
        .tag_keys("symbol")
    )


def link(title, url):
    return (
        dashboard.DashboardLink(title)
        .type(models.DashboardLinkType.LINK)
        .url(url)
        .icon("external link")
    )


def board(title, uid, rows, *matchers):
    windows = ["1m", "5m", "30m", "2h", "1d"]
    built = dashboard.Dashboard(title).uid(uid).tags(["lob-streamer"]).timezone("utc").readonly()
    built.refresh("10s").time("now-1h", "now").tooltip(models.DashboardCursorSync.CROSSHAIR)
    built.with_variable(
        dashboard.DatasourceVariable("source").label("Prometheus").type("prometheus")
    )
    window = dashboard.CustomVariable("window").label("Score window").values(",".join(windows))
    built.with_variable(window.current(models.VariableOption(True, "5m", "5m")))
    daemon = dashboard.TextBoxVariable("daemon").label("Status page").default_value(DAEMON)
    built.with_variable(daemon.current(models.VariableOption(True, DAEMON, DAEMON)))
    built.annotation(changes("Swaps", "green", 'outcome="swapped"', *matchers))
    built.annotation(changes("Rollbacks and withdrawals", "red", 'outcome!="swapped"', *matchers))
    for name, panels in rows.items():
        built.with_row(dashboard.Row(name))
        for each in panels:
            built.with_panel(each)
    return built


def rate(counter, by=""):
    return query(
        f"sum by ({by}) (rate(streamer_{counter}[$__rate_interval]))",
        f"{{{{{by}}}}}" if by else "events",
    )


def feed():
    latency = "histogram_quantile({}, sum by (le) (rate(streamer_prediction_seconds_bucket[$__rate_interval])))"
    return [
        figure("Replicas connected", "none", "sum(streamer_connected)"),
        figure("Symbols live", "none", 'sum(streamer_symbols{state="live"})'),
        figure(
            "Silent or without a book",
            "none",
            'sum(streamer_symbols{state=~"silent|no_book"})',
            red_from=1,
        ),
        figure(
            "Behind",
            "s",
            "max(streamer_behind_seconds)",
            about="0 while under five seconds.",
            red_from=5,
        ),
        figure("Next adaptation in", "s", "min(streamer_next_adaptation_seconds)").no_value("off"),
        figure("Adaptation paused", "bool_yes_no", "max(streamer_adaptation_paused)", red_from=1),
        graph("Events", "suffix: /s", rate("events_total"), rate("dropped_total", "reason")).min(0),
        graph(
            "Lag",
            "suffix: messages",
            query("max by (partition) (streamer_lag_messages)", "{{partition}}"),
        ).min(0),
        graph(
            "Symbols by state",
            "suffix: symbols",
            query("sum by (state) (streamer_symbols) > 0", "{{state}}"),
        ).min(0),
        graph(
            "Time to a prediction",
            "s",
            *(query(latency.format(share), f"p{100 * share:g}") for share in (0.5, 0.99, 0.999)),
            about="From an event's arrival in the process. Estimated from buckets.",
            width=12,
        ).min(0),
        graph(
            "Rejects",
            "suffix: /s",
            query("sum(rate(streamer_rejects_total[$__rate_interval]))", "all"),
            query(
                "sum by (reason) (rate(streamer_rejects_total[$__rate_interval])) > 0", "{{reason}}"
            ),
            width=12,
        ).min(0),
    ]


def overview():
    served, base = (
        confusion("$__range", 'symbol!=""', f'forecaster="{name}"') for name in ("served", "base")
    )
    gain = f"100 * ({macro_f1(served, 'symbol')} - {macro_f1(base, 'symbol')})"
    age = "max by (symbol, model, state) (streamer_model_age_seconds"
    age += "".join(
        f" * on (job, instance, symbol) group_left ({label}) streamer_{metric}"
        for label, metric in (("model", "model_info"), ("state", "symbol_state"))
    )
    rows = {
        "Feed": feed(),
        "Scores, all symbols pooled": [
            *scores(),
            listing(
                "Served less base", "suffix: points", gain, "macro-F1", "Over the time range."
            ).decimals(1),
            graph(
                "Input drift, the five largest",
                "suffix: σ",
                query("topk(5, max by (symbol) (streamer_input_drift_ratio))", "{{symbol}}"),
                width=12,
            ),
        ],
        "Adaptation": [
            listing("Models", "s", f"{age})", "serving for"),
            last_verdicts(""),
            graph(
                "Verdicts in the score window",
                "suffix: verdicts",
                query(
                    "round(sum by (outcome) (increase(streamer_verdicts_total[$window])))",
                    "{{outcome}}",
                ),
            ),
            graph(
                "Waiting for a verdict",
                "suffix: symbols",
                query("sum(streamer_adaptation_waiting_symbols)", "all"),
            ),
            graph("Oldest open request", "s", query("max(streamer_oldest_request_seconds)", "age")),
        ],
        "Resources": [
            graph(
                "CPU of the serving process",
                "suffix: cores",
                rate("process_cpu_seconds_total", "instance"),
            ).min(0),
            graph(
                "Its memory",
                "bytes",
                query("streamer_process_resident_memory_bytes", "{{instance}}"),
            ).min(0),
            graph(
                "Free on the store's disk", "bytes", query("min(streamer_disk_free_bytes)", "free")
            ).min(0),
        ],
    }
    built = board("lob-streamer", "lob-streamer", rows)
    return built.link(link("Status page", "${daemon:raw}/")).link(
        link("By symbol", "/d/lob-streamer-symbol")
    )


def symbol():
    def own(metric, by=""):
        return f"max by ({by}) (streamer_{metric}{{{OWN}}})"

    def timeline(title, metric, label):
        queries = [query(own(metric, label), f"{{{{{label}}}}}")]
        built = panel(statetimeline.Panel(), title, queries, "", 12, 6).show_value(
            kinds.VisibilityMode.NEVER
        )
        colours = dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC)
        return built.color_scheme(colours).legend(common.VizLegendOptions().show_legend(False))

    cells = confusion("$__range", OWN, 'forecaster="served"')()
    rows = {
        "Now": [
            name_of("State", own("symbol_state", "state"), "{{state}}", 4),
            name_of("Model", own("model_info", "model"), "{{model}}", 8),
            figure("Serving for", "s", own("model_age_seconds")),
            figure("Pinned", "bool_yes_no", own("model_pinned")),
            figure(
                "Horizon", "s", own("horizon_seconds"), about="How long a label takes to arrive."
            ),
            last_verdicts(OWN, width=24, height=4),
        ],
        "Scores": [
            *scores(OWN),
            graph(
                "Recent log-loss",
                "suffix: nats",
                query(own("recent_log_loss_nats", "forecaster"), "{{forecaster}}"),
            ),
            graph("Input drift", "suffix: σ", query(own("input_drift_ratio"), "drift")).min(0),
            listing(
                "Confusion over the time range",
                "percentunit",
                f"sum by (label, call) ({cells}) / scalar(sum({cells}))",
                "share",
                width=8,
            ),
        ],
        "Feed": [
            graph("Events", "suffix: /s", rate(f"symbol_events_total{{{OWN}}}"), width=12).min(0),
            graph(
                "Trading time without an event",
                "s",
                query(own("symbol_quiet_seconds"), "quiet"),
                width=12,
            ).min(0),
            timeline("States", "symbol_state", "state"),
            timeline("Models", "model_info", "model"),
        ],
    }
    names = dashboard.QueryVariable("symbol").label("Symbol").datasource(SOURCE).regex("/^[^`]+$/")
    names.query("label_values(streamer_symbol_state, symbol)").allow_custom_value(False)
    names.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(
        models.VariableSort.ALPHABETICAL_ASC
    )
    built = board("lob-streamer: symbol", "lob-streamer-symbol", rows, OWN).with_variable(names)
    adapt = link("Adapt now", "${daemon:raw}/?symbol=${symbol:percentencode}#adapt").target_blank(
        True
    )
    return built.link(adapt).link(link("Overview", "/d/lob-streamer"))


def finished(builder):
    built = builder.build()
    for number, each in enumerate(built.panels, 1):
        each.id_val = number
    for each in (*built.links, *built.annotations.list_val):
        each.placement = None  # the SDK's default hides them in a menu
    return built


def dashboards():
    """Each file's name and text."""
    encoder = JSONEncoder(sort_keys=True, indent=1)
    return {
        f"{each.__name__}.json": encoder.encode(finished(each())) + "\n"
        for each in (overview, symbol)
    }


if __name__ == "__main__":
    for name, text in dashboards().items():
        (Path(__file__).parent / "dashboards" / name).write_text(text, encoding="utf-8")
