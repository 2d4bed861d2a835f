"""The spec that settings ask for, and how a base can contradict them."""

from msgspec.structs import replace

from adapters.model import Model, with_horizons
from adapters.recipe import CNN, DEFAULT_SPEC, PAPER_SPEC
from adapters.spec import LabelRule, Layer, Spec, parse_horizons
from replay.market.books import PUBLISHED_HORIZONS
from streamer.errors import StreamerError
from streamer.settings.model import ModelSettings


def spec_for(settings: ModelSettings, priced: bool, start: Spec | None = None) -> Spec:
    """`start`, or else the preset's spec, with whatever the settings change in it.

    Books without prices select the paper's preset.
    """
    if not priced and (settings.preset == "default" or settings.input == "features"):
        raise StreamerError(
            "these books are normalised and hold no prices, so they need the paper's preset"
        )
    preset = PAPER_SPEC if settings.preset == "paper" or not priced else DEFAULT_SPEC
    spec = start or preset
    label = _label(settings, spec.label)
    if settings.preset:
        label = replace(label, kind=preset.label.kind)
    if label.given and label.horizon not in PUBLISHED_HORIZONS:
        raise StreamerError(
            f"wrong setting horizon: published labels exist for {PUBLISHED_HORIZONS} only"
        )
    horizons = spec.horizons if settings.horizons is None else parse_horizons(settings.horizons)
    if horizons and not priced:
        raise StreamerError("wrong setting horizons: these books hold no prices to forecast")
    layers = _layers(settings, spec)
    return Spec(layers, settings.input or spec.input, label, priced, horizons, spec.least_unit)


def at_asked_horizons(base: Model, settings: ModelSettings) -> Model:
    """The base for the horizons in the settings, where that takes no training."""
    horizons = parse_horizons(settings.horizons) if settings.horizons else ()
    return with_horizons(base, horizons) if horizons and base.spec.horizons else base


def contradiction(base: Model, settings: ModelSettings) -> str | None:
    """What the settings ask for that the base does not have, if anything."""
    has = _described(base.spec)
    asked = _described(spec_for(settings, base.spec.priced, base.spec))
    for name in has:
        if has[name] != asked[name]:
            return (
                f"the setting {name} asks for {asked[name]}, but the base {base.id} has {has[name]}"
            )
    return None


def _described(spec: Spec) -> dict[str, object]:
    """The spec in the words of the settings."""
    layers = (f"{layer.kind}:{layer.features}x{layer.steps}" for layer in spec.layers)
    return {
        "preset": spec.label.name,
        "horizon": spec.label.horizon,
        "threshold_bps": spec.label.threshold_bps,
        "input": spec.input,
        "network or layers": ",".join(layers),
        "horizons": ",".join(horizon.name for horizon in spec.horizons) or "none",
    }


def _label(settings: ModelSettings, label: LabelRule) -> LabelRule:
    if settings.threshold_bps is not None:
        label = replace(label, threshold_bps=settings.threshold_bps)
    return replace(label, horizon=settings.horizon or label.horizon)


def _layers(settings: ModelSettings, spec: Spec) -> tuple[Layer, ...]:
    if settings.network == "cnn":
        if settings.layers:
            raise StreamerError("wrong setting layers: the CNN's layout is fixed")
        return CNN
    if not settings.layers:
        return spec.layers if spec.bilinear or settings.network is None else DEFAULT_SPEC.layers
    hidden = []
    for part in settings.layers.rstrip(",").split(","):
        kind, _, shape = part.rpartition(":")
        features, steps = map(int, shape.split("x"))
        hidden.append(Layer("tabl" if kind else "bl", features, steps))
    return (*hidden, Layer("tabl", 3, 1))
