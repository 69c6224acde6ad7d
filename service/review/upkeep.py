"""What review does beside the requests: it keeps the label store and the live error up to date.

Each has a thread of its own. No prediction and no scrape waits for either, or fails with it.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from demur.data.captures import (
    capture_name,
    is_from_before_journals,
)
from demur.data.label_database import TIMEOUT
from demur.data.labels import LabelStore
from demur.data.served import ServedBundle, served_bundles
from demur.data.verdicts import Journal
from demur.errors import StoreError, UnavailableError
from demur.inference.predictor import Predictor
from demur.promises.live import JudgedAudit, Live, StopCause
from demur.service.review.capture import CaptureOptions
from demur.service.review.folder import CaptureFolder
from demur.service.review.live import AuditLabels

INTERVAL = 0.5  # Seconds between two looks at the store, or at the journal.
REST = 30  # The live error is worked out again after so many times as long as it took.
EVICT_FROM, EVICT_TO, SPARED = 0.95, 0.9, 0.1  # Shares of the quota.
IDLE_INTERVAL = 3  # Seconds between two looks at a store to which this worker has nothing to add.

_STALLED_AFTER = 120  # Seconds for one look at the capture folder.

logger = logging.getLogger(__name__)


class Periodic:
    """A daemon thread, so that a disk or a server that hangs cannot keep the process alive."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    def start(self, step: Callable[[], None]) -> None:
        """Only the thread holds `step`, so that no cycle keeps a dropped model in memory."""
        if not (self._thread and self._thread.is_alive()):  # As after a fork.
            self._stopping.clear()
            self._thread = threading.Thread(None, self._run, self._name, [step], daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(TIMEOUT)

    def _run(self, step: Callable[[], None]) -> None:
        while not self._stopping.is_set():
            try:
                step()
            except Exception:
                logger.exception("%s failed, and will be tried again.", self._name)
                self._stopping.wait(60)
            self._stopping.wait(INTERVAL)


class StoreKeeper:
    """Adds this worker's captures to the store, makes room, and opens it again after a failure."""

    def __init__(self, options: CaptureOptions, key: str) -> None:
        assert options.capture
        self.failing = False
        self._store = LabelStore(options.capture / key, options.database_url, key)
        self._folders = options.folders(key) if options.evict_unlabelled else {}
        self._captured: deque[Path] = deque()
        self._is_open = False
        self._syncing = threading.Lock()

    def register(self, image: Path) -> None:
        self._captured.append(image)

    @property
    def has_work(self) -> bool:
        return bool(self._captured) or self.failing

    def close(self) -> None:
        self._store.close()

    @contextmanager
    def store(self, despite_failure: bool = False) -> Iterator[LabelStore]:
        """With this worker's captures in it. One that is known to fail is refused at once."""
        unavailable = UnavailableError("fault", "The label store does not answer.", TIMEOUT)
        if self.failing and not despite_failure:
            raise unavailable
        try:
            self._sync(unavailable)
            yield self._store
        except StoreError as error:
            if not self.failing:
                logger.error("The label store fails. Predictions and capture go on. %s", error)
            self.failing, self._is_open = True, False
            raise unavailable from None

    def tend(self, store: LabelStore) -> None:
        store.check()
        for purpose, folder in self._folders.items():
            if folder.fullness() > EVICT_FROM:
                spared = round(SPARED * folder.images())  # Somebody may have made room, too.
                while store.evict(purpose, spared, partial(self._evict, folder)):
                    pass
        if self.failing:
            logger.warning("The label store works again.")
        self.failing = False

    def _sync(self, unavailable: UnavailableError) -> None:
        if not self._syncing.acquire(timeout=TIMEOUT):
            raise unavailable
        try:
            captured = [self._captured.popleft() for _ in range(len(self._captured))]
            if self._is_open:
                self._store.add(captured)
            else:
                self._store.open()  # It finds those in the folder.
                self._is_open = True
        finally:
            self._syncing.release()

    def _evict(self, crowded: CaptureFolder, image: Path) -> bool:
        capture_id, extension = image.name.partition(".")[0], image.suffix[1:]
        if wanted := crowded.fullness() > EVICT_TO:
            for purpose, folder in self._folders.items():
                folder.delete(folder.path / capture_name(capture_id, purpose, extension))
        return wanted


class Review:
    """One worker's. It has read the journal when it is made, so no restart clears an alarm."""

    def __init__(
        self,
        options: CaptureOptions,
        key: str,
        serving: Callable[[], Predictor],
        capture_fails: Callable[[], bool],
    ) -> None:
        assert options.capture
        self.keeper = StoreKeeper(options, key)
        self._serving, self._capture_fails = serving, capture_fails
        self._key, self._folder = key, options.capture / key
        self._journal = Journal(self._folder)
        self._audit = options.folders(key)["audit"]
        with suppress(OSError):  # It then shows as the cause of a stopped audit.
            self._audit.open()
        self._is_off = not options.audit_rate
        self._labels = AuditLabels(self._journal, serving())
        self._tested: tuple[AuditLabels, Live] = self._labels, self._labels.live()
        self._sizes: dict[str, tuple[int, int | None]] = {}  # Of the audit, by bundle.
        self._obstacle: StopCause | None = None
        self._following = threading.Lock()
        self._looked_at, self._next_test, self._next_tending = time.monotonic(), 0.0, 0.0
        self._saved: tuple[str, float, bool] | None = None
        self._tending, self._testing = Periodic("demur-label-store"), Periodic("demur-live-error")
        if is_from_before_journals(self._folder):  # Its labels, and any alarm, are in the store.
            self.tend_store()
        self.follow_journal()

    def start(self) -> None:
        self._tending.start(self._tend_store_if_due)
        self._testing.start(self._follow_and_save)

    def stop(self) -> None:
        self._testing.stop()
        self._tending.stop()
        self.keeper.close()

    def live(self) -> Live | None:
        """At once. None for a moment after a reload."""
        labels, live = self._tested
        is_current = labels.predictor.bundle_id == self._serving().bundle_id
        return self._with_state(labels, live) if is_current else None

    def names(self) -> list[str]:
        """Under which this model's decisions are recorded. That of `--model` takes its bundle's.

        Two products' bundles may have one name, so those from before `--models` go by their ids.
        """
        served = served_bundles(self._folder)
        if not self._key:
            return [self._serving().manifest.name, *(each.name for each in served)]
        products = {each.name for each in self._folder.parent.iterdir()}
        return [self._key, *(s.model for s in served if not s.key and s.name not in products)]

    def tested(self) -> tuple[Predictor, JudgedAudit, Live]:
        """With the evidence. It may take a while."""
        self.follow_journal()
        labels, live = self._tested
        return labels.predictor, labels.judged(), self._with_state(labels, live)

    def tend_store(self) -> None:
        with suppress(UnavailableError), self.keeper.store(despite_failure=True) as store:
            predictor = self._serving()
            self._sizes = {predictor.bundle_id: store.audit_size(predictor.names_in_store)}
            self.keeper.tend(store)

    def follow_journal(self) -> None:
        with self._following:
            self._looked_at, self._obstacle = time.monotonic(), self._audit.obstacle()
            if is_new := self._labels.predictor is not self._serving():
                self._labels = AuditLabels(self._journal, self._serving())
            elif time.monotonic() < self._next_test:
                return
            with suppress(StoreError):  # The keeper tells of it.
                is_new |= self._labels.follow()
            if is_new:
                started = time.thread_time()
                self._tested = self._labels, self._labels.live()
                self._next_test = time.monotonic() + REST * (time.thread_time() - started)

    def _tend_store_if_due(self) -> None:
        if self.keeper.has_work or time.monotonic() > self._next_tending:
            self.tend_store()
            self._next_tending = time.monotonic() + IDLE_INTERVAL

    def _follow_and_save(self) -> None:
        self.follow_journal()
        labels, tested = self._tested
        predictor, live = labels.predictor, self._with_state(labels, tested)
        if self._saved != (state := (predictor.id, labels.last_verdict, live.audit.stopped)):
            note = ServedBundle.of(self._key, predictor, live.model_dump(mode="json"))
            with suppress(OSError):
                note.save(self._folder)
                self._saved = state

    def _with_state(self, labels: AuditLabels, live: Live) -> Live:
        captured, began = self._sizes.get(labels.predictor.bundle_id, (0, None))
        captured = max(captured, live.audit.captured)
        since = max(labels.last_verdict, began or 0)
        waits = since and captured > live.audit.labelled + live.audit.skipped
        state = {
            "captured": captured,
            "waiting_since": datetime.fromtimestamp(since, UTC) if waits else None,
            "cause": self._stop_cause(),
        }
        return live.model_copy(update={"audit": live.audit.model_copy(update=state)})

    def _stop_cause(self) -> StopCause | None:
        if time.monotonic() - self._looked_at > _STALLED_AFTER or self._capture_fails():
            return "disk"
        return self._obstacle or (
            "store" if self.keeper.failing else "off" if self._is_off else None
        )
