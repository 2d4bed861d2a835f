"""The kinds of panel that the dashboards are made of, and the PromQL that they share."""

import re

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${source}")
SYMBOL_PAGE = (
    "/d/lob-streamer-symbol?var-symbol=${__value.raw:percentencode}"
    "&${job:queryparam}&${__url_time_range}"
)
TONES = {
    "forecaster": {"served": "blue", "base": "orange", "naive": "text"},
    "label": {"down": "red", "flat": "text", "up": "green"},
}


def of_job(expression):
    """The expression with every selector narrowed to the chosen job, which is one store."""

    def narrowed(selector):
        name, brace = selector.groups()
        return f'{name}{{job="$job", ' if brace else f'{name}{{job="$job"}}'

    return re.sub(r"""(?<![\w"`])(streamer_\w+|up\b|ALERTS)(\{)?""", narrowed, expression)


def select(metric, *matchers):
    return f"streamer_{metric}{{{', '.join(matchers)}}}" if matchers else f"streamer_{metric}"


def confusion(window, *matchers):
    return f"increase({select('confusion_total', *matchers)}[{window}])"


def macro_f1(window, *matchers, by="forecaster"):
    """PromQL for macro-F1 over the window. A class with no label and no call counts as 0."""
    counts = confusion(window, *matchers)
    hits = " or ".join(
        confusion(window, *matchers, f'label="{name}"', f'call="{name}"')
        for name in ("down", "flat", "up")
    )
    labelled = f"sum by ({by}, label) ({counts})"
    called = f'label_replace(sum by ({by}, call) ({counts}), "label", "$1", "call", "(.*)")'
    either = f"({labelled} + on ({by}, label) {called}) > 0"
    return f"sum by ({by}) (2 * sum by ({by}, label) ({hits}) / ({either})) / 3"


def query(expression, legend=""):
    return prometheus.Dataquery().datasource(SOURCE).expr(of_job(expression)).legend_format(legend)


def by(label, expression, aggregate="sum"):
    """A query with a series for each value of the label."""
    return query(f"{aggregate} by ({label}) ({expression})", f"{{{{{label}}}}}")


def rate(counter, *matchers):
    return f"rate({select(counter, *matchers)}[$__rate_interval])"


def _panel(builder, title, queries, about, width, height):
    targets = [each.ref_id(name) for name, each in zip("ABCD", queries, strict=False)]
    builder.title(title).description(about).datasource(SOURCE).targets(targets)
    legends = [each.build().legend_format for each in queries]
    for label, tones in TONES.items():
        for name, tone in tones.items() if f"{{{{{label}}}}}" in legends else ():
            colour = models.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": tone})
            builder.override_by_name(name, [colour])
    return builder.span(width).height(height)


def graph(title, unit, *queries, about="", width=8):
    legend = common.VizLegendOptions().show_legend(True)
    legend.display_mode(kinds.LegendDisplayMode.LIST).placement(kinds.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI)
    tooltip.sort(kinds.SortOrder.DESCENDING)
    built = _panel(timeseries.Panel(), title, queries, about, width, 8)
    return built.unit(unit).tooltip(tooltip).legend(legend)


def figure(title, unit, expression, legend="", about="", width=4, red_from=None):
    steps = [models.Threshold(None, "text")]
    if red_from:
        steps.append(models.Threshold(red_from, "red"))
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
    built = _panel(stat.Panel(), title, [query(expression, legend).instant()], about, width, 4)
    built.unit(unit).thresholds(thresholds).graph_mode(kinds.BigValueGraphMode.NONE)
    return built.reduce_options(common.ReduceDataOptions().calcs(["last"]))


def label_value(title, expression, label, width=4, **options):
    """A figure that shows a label of its series, such as a state, in place of a number."""
    series = f"max by ({label}) ({expression})"
    built = figure(title, "none", series, f"{{{{{label}}}}}", width=width, **options)
    return built.text_mode(kinds.BigValueTextMode.NAME)


def listing(title, unit, expression, value, about="", width=12, height=8):
    """A table with a row for each series. A symbol leads to its own dashboard."""
    rows = query(expression).instant().format(PromQueryFormat.TABLE)
    built = _panel(table.Panel(), title, [rows], about, width, height)
    columns = {
        "excludeByName": {"Time": True},
        "indexByName": {"symbol": 0},
        "renameByName": {"Value": value},
    }
    built.with_transformation(models.DataTransformerConfig(id_val="organize", options=columns))
    links = models.DynamicConfigValue("links", [{"title": "Open", "url": SYMBOL_PAGE}])
    built.override_by_name("symbol", [links])
    return built.override_by_name(value, [models.DynamicConfigValue("unit", unit)])


def timeline(title, expression, label):
    built = _panel(statetimeline.Panel(), title, [by(label, expression, "max")], "", 12, 6)
    built.show_value(kinds.VisibilityMode.NEVER)
    built.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
    return built.legend(common.VizLegendOptions().show_legend(False))


def model_changes(name, colour, *matchers):
    """An annotation at each change of model that the matchers select."""
    changes = select("model_change_timestamp_seconds", *matchers)
    built = dashboard.AnnotationQuery().name(name).datasource(SOURCE).enable(True)
    built.expr(of_job(f"1000 * max by (symbol, outcome, model) ({changes})")).step("10s")
    built.icon_color(colour).use_value_for_time(True)
    return built.title_format("{{outcome}}").text_format("{{model}}").tag_keys("symbol")


def menu(name, label, values):
    """A variable whose choices are those of the Grafana query `values`."""
    built = dashboard.QueryVariable(name).label(label).datasource(SOURCE).query(values)
    built.allow_custom_value(False).refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return built.sort(models.VariableSort.ALPHABETICAL_ASC)


def link(title, url):
    built = dashboard.DashboardLink(title).type(models.DashboardLinkType.LINK)
    return built.url(url).icon("external link")
