"""A store: how it is opened, and its policy and models."""

import fcntl
import hashlib
import re
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Self

import structlog

from adapters.errors import ModelError
from adapters.model import Model
from streamer.errors import StreamerError
from streamer.store.blobs import DRAFT_SUFFIX, Blobs, Result, Unavailable, get_if_any, make_folder
from streamer.store.consistency import check_consistent
from streamer.store.locations import Location, is_remote, normalised, open_blobs
from streamer.store.manifest import INPUT_TABLES
from streamer.store.marker import MARKER, Marker, new_marker, read_marker
from streamer.store.policy import Policy, policy_document
from streamer.store.presence import Presence, announce_change, check_conditional_writes, in_use
from streamer.store.requests import Requests
from streamer.store.tables import Placements, Tables
from streamer.store.upgrade.marker import readable, upgrade_bucket, upgrade_folder

log = structlog.get_logger(__name__)
_RETRY_SECONDS = 1.0
MODELS = "models/"
_MODEL_NAME = re.compile(r"models/((?:base|adapter)-.*)\.safetensors")


class Store(Tables):
    """Everything that outlasts a process: commits, tables, models, requests and the policy.

    Open one with `existing` to read it, or with `serving` to write to it.
    """

    def __init__(self, location: Location, blobs: Blobs | None = None) -> None:
        super().__init__(blobs or open_blobs(location))
        self.location = normalised(location)
        self.folder = None if is_remote(location) else Path(location)
        self.requests = Requests(self, self.announce, self.patiently)
        self._policy = policy_document(self.blobs)
        self._is_followed = False  # whether a thread keeps the policy up to date
        self._is_announced = True
        self._given_up = threading.Event()

    @classmethod
    def existing(cls, location: Location) -> Self:
        """Open a store to read it. One of an older format is left as it is."""
        name = normalised(location)
        with naming_the_store(name):
            store = cls(location, readable(open_blobs(location), name))
            store.policy()
        return store

    @classmethod
    @contextmanager
    def serving(cls, location: Location, alone: bool, for_repair: bool = False) -> Iterator[Self]:
        """Open a store to write to it, making or upgrading it if need be.

        Replicas share a store with one another, and a replay is `alone` on it. A store whose files
        disagree with its commits is refused, unless it is opened `for_repair`.
        """
        store = cls(location, open_blobs(location, patient=False))
        with ExitStack() as stack:
            if store.folder:
                make_folder(store.folder)
                store._create_if_empty()
                lock = stack.enter_context((store.folder / MARKER).open("r+b", buffering=0))
                upgrade_folder(store.folder, lock, for_repair)
                store._lock(lock, alone)
            else:
                check_conditional_writes(store.blobs)
                store._create_if_empty()
                upgrade_bucket(store.blobs, store.location)
                store._follow(stack.enter_context(Presence(store.blobs, alone)))
            if not for_repair:
                check_consistent(store)
            yield store

    @property
    def id(self) -> str:
        """A random name that a copy keeps, and that a fork or a store made anew does not."""
        return f"{self._marker.id:016x}"

    def identity(self) -> str:
        """Give a name that all replicas of this store agree on, and that no copy of it has."""
        place = (self.folder / MARKER).stat().st_ino if self.folder else self.location
        return digest(f"{self.id} {place}")[:16]

    def version(self) -> str:
        """Give a text that changes whenever the journal's content or order may have."""
        names = [
            file.name
            for manifest in self.manifests()
            for table in INPUT_TABLES
            for file in manifest.files_of(table)
        ]
        return digest(repr(names))

    def document_numbers(self) -> dict[str, int]:
        """Give the versions of the policy and the placements that this process knows."""
        return {each.folder: each.cached_number for each in (self._policy, self.placements)}

    def disk_usage(self) -> tuple[int, int] | None:
        """Give the free and the total bytes of the store's disk, or None on S3."""
        if self.folder is None:
            return None
        usage = shutil.disk_usage(self.folder)
        return usage.free, usage.total

    def is_vacant(self) -> bool:
        """Tell whether a store may be made here without mixing with other files."""
        if self.folder is None:
            return all(name.endswith(DRAFT_SUFFIX) for name in self.blobs.list(""))
        names = {path.name for path in self.folder.glob("[!.]*")}
        return not self.folder.is_file() and names <= {"lost+found"}  # which a new disk has

    def patiently(self, operation: Callable[[], Result]) -> Result:
        """Repeat an operation on the store until S3 answers, or until `give_up` is called."""
        failures = 0
        while True:
            try:
                return operation()
            except Unavailable as error:
                failures += 1
                if failures.bit_count() == 1:  # the 1st, 2nd, 4th and so on
                    log.warning("waiting for the store", cause=error.strerror)
                if self._given_up.wait(_RETRY_SECONDS):
                    raise

    def give_up(self) -> None:
        """Stop waiting for S3. A commit that cannot be written now raises Unavailable."""
        self._given_up.set()

    @property
    def has_given_up(self) -> bool:
        """Whether the process is stopping, so that long work on the store should end."""
        return self._given_up.is_set()

    def policy_if_any(self) -> Policy | None:
        """Give the policy, or None if the store has not begun."""
        return (self._is_followed and self._policy.cached) or self._policy.read()

    def policy(self) -> Policy:
        """Give the policy. It stays the same object for as long as it is unchanged."""
        if (policy := self.policy_if_any()) is None:
            raise StreamerError(f"the store {self.location} is empty")
        return policy

    def begin(self, policy: Policy) -> None:
        """Give a new store its policy, unless another replica has just done so."""
        self._policy.amend(lambda old: old or policy)

    def amend(self, change: Callable[[Policy], Policy]) -> Policy:
        """Change the policy. `change` must be idempotent, as a conflict repeats it."""
        policy = self._policy.amend(lambda old: change(old or self.policy()))
        self.announce()
        assert policy is not None
        return policy

    def announce(self) -> None:
        """Tell the other processes on S3 of a change. If that fails, the next poll does it."""
        if self.folder is None:
            self._is_announced = False
            with suppress(Unavailable):
                announce_change(self.blobs)
                self._is_announced = True

    def announced_placements(self) -> Placements:
        """Give placements that hold every announced move, without a request to S3."""
        return self.placements.cached if self._is_followed else self.placements.read()

    def save(self, model: Model) -> None:
        """Store a model, in place of a damaged copy if there is one."""
        name = model_name(model.id)
        content = model.to_bytes()
        if not self.blobs.put(name, content) and self.blobs.get(name) != content:
            self.blobs.delete(name)
            self.blobs.put(name, content)

    def load(self, model_id: str) -> Model:
        """Read a stored model, and prove that it is the one that the id names."""
        name = model_name(model_id)
        where = self.blobs.where(name)
        try:
            model = Model.from_bytes(self.blobs.get(name))
        except (FileNotFoundError, PermissionError, ModelError) as error:
            raise _unusable(where, error) from None
        if model.id != model_id:
            raise ModelError(f"{where} holds another model, {model.id}")
        return model

    def model_ids(self) -> list[str]:
        """List the stored models, but not the files that a user has put among them."""
        found = map(_MODEL_NAME.fullmatch, self.blobs.list(MODELS))
        return sorted(match[1] for match in found if match)

    @cached_property
    def _marker(self) -> Marker:
        return read_marker(self.blobs, self.location)

    def _create_if_empty(self) -> None:
        # The marker is looked for twice, since another replica may be creating the store just now.
        if get_if_any(self.blobs, MARKER) is None:
            if not self.is_vacant() and get_if_any(self.blobs, MARKER) is None:
                raise StreamerError(f"{self.location} is neither empty nor a store")
            self.blobs.put(MARKER, new_marker(secrets.randbits(63)))
        read_marker(self.blobs, self.location)

    def _lock(self, lock: BinaryIO, alone: bool) -> None:
        try:
            fcntl.flock(lock, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(self.location) from None

    def _follow(self, presence: Presence) -> None:
        """From now on, serving reads the policy, moves and requests from memory."""

        def on_change() -> None:
            self._policy.read()
            self.placements.read()
            self.requests.refresh()

        def on_poll() -> None:
            if self.requests.open():
                self.requests.read_verdicts()
            if not self._is_announced:
                self.announce()

        self.requests.is_followed = True
        presence.start(on_change, on_poll)
        self._is_followed = True


def model_name(model_id: str) -> str:
    """Give the name of a model's blob."""
    return f"{MODELS}{model_id}.safetensors"


def read_model(path: Path) -> Model:
    """Read a model from a file outside the store."""
    try:
        return Model.from_bytes(path.read_bytes())
    except (OSError, ModelError) as error:
        raise _unusable(str(path), error) from None


def digest(text: str) -> str:
    """Give a short name for any text, safe in a path or a key."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


@contextmanager
def naming_the_store(location: str) -> Iterator[None]:
    """Turn a failure of the disk or of S3 into a message."""
    try:
        yield
    except OSError as error:
        raise StreamerError(f"the store {location} cannot be used: {error.strerror}") from None


def _unusable(where: str, error: Exception) -> ModelError:
    return ModelError(f"the model {where} cannot be used: {getattr(error, 'strerror', error)}")
