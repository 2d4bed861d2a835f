"""Writes the library, its header and the models into a folder, and keeps the models current."""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import structlog

from adapters.errors import ModelError
from streamer.api import saving
from streamer.api.model_reader import Followed, ModelReader, read_learnt
from streamer.api.models import check_servable, engine_for, load_model
from streamer.api.saving import Contents
from streamer.engine import Prepared
from streamer.errors import StreamerError
from streamer.export import library
from streamer.export.image import image
from streamer.export.library import Target
from streamer.settings.model import DEFAULT_PAUSE_MINUTES
from streamer.store.guarding import check_out, write_whole
from streamer.store.store import Store, naming_the_store

log = structlog.get_logger(__name__)
MODELS = "forecaster.lob"
_POLL_SECONDS = 1.0


class StoreContents:
    """A store's models, and what its daemon has learnt of each symbol."""

    def __init__(self, location: str, symbols: Collection[str] | None) -> None:
        self._location = location
        with naming_the_store(location):
            self._followed = Followed.of(Store.existing(location), location, symbols)
        self._reader = ModelReader(self._followed)
        self._adapters: dict[str, Prepared | None] = {}
        self._made_of: object = None  # the models and hours of the last contents

    def read_if_changed(self) -> Contents | None:
        """The contents, unless their models and trading hours are those of the last call."""
        changes = self._reader.read()
        self._adapters.update(changes.adapters)
        followed = self._followed
        policy = followed.policy
        made_of = (followed.base.id, dict(followed.adapter_ids), policy.markets)
        if changes.error and self._made_of is None:
            raise StreamerError(changes.error)
        if made_of == self._made_of:
            return None
        if changes.error:
            log.warning("a symbol keeps its earlier model", cause=changes.error)
        with naming_the_store(self._location):
            learnt = read_learnt(Store.existing(self._location), followed)
        if missing := sorted((followed.symbols or set()) - learnt.keys()):
            log.warning("the store has not served these symbols, so they start cold", names=missing)
        self._made_of = made_of
        settings = (policy.pause_minutes, policy.sample, policy.markets)
        states = [each.without_waiting() for each in learnt.values()]
        return Contents(followed.base, *settings, None, dict(self._adapters), states)


def export(
    source: str | None, out: Path, cpu: str | None, symbols: Collection[str] | None, follow: bool
) -> None:
    """`source` is a store, a file of `Forecaster.save`, a model's file, or None for our base."""
    is_store = source is not None and not Path(source).is_file()
    if not is_store and (follow or symbols):
        raise StreamerError(f"{'--follow' if follow else '--symbol'} needs a store")
    target = Target.of(cpu)
    store = StoreContents(source, symbols) if source and is_store else None
    contents = store.read_if_changed() if store else _of_file(source)
    assert contents is not None
    out.mkdir(parents=True, exist_ok=True)
    check_out(out / MODELS, [Path(source)] if source and not is_store else [])
    build = target.build  # now, since an upgrade may replace the sources while this follows
    files = {
        library.NAME: target.library(),
        library.HEADER.name: library.HEADER.read_bytes(),
        MODELS: image(contents, build),
    }
    for name, content in files.items():
        write_whole(out / name, content)
    print(f"{out}: {', '.join(files)}", flush=True)
    if store and follow:
        with suppress(KeyboardInterrupt):  # which is how following ends
            _follow(store, out / MODELS, build)


def _follow(store: StoreContents, path: Path, build: str) -> None:
    """Whatever fails, the last good file stays, and the next round tries again."""
    unwritten = None
    last_failure = ""
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            unwritten = store.read_if_changed() or unwritten
            if unwritten:
                write_whole(path, image(unwritten, build))
                log.info("the models have changed", file=str(path))
            unwritten = None
            last_failure = ""
        except (StreamerError, ModelError) as error:
            if str(error) != last_failure:
                log.error("the models are not kept current", cause=str(error))
            last_failure = str(error)


def _of_file(path: str | None) -> Contents:
    if path is None or not saving.is_saved(Path(path)):
        model = load_model(path)
        check_servable(model)
        engine, adapter = engine_for(model, DEFAULT_PAUSE_MINUTES, None)
        sample = str(engine.sequencer.sampling)
        return Contents(engine.base, DEFAULT_PAUSE_MINUTES, sample, (), adapter)
    return saving.read(Path(path))
