"""How far a run has learnt from a journal. It is kept in the manifest, so it commits with rows."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from layerknn.core.errors import Error
from layerknn.detector.detector import Detector
from layerknn.journal import decisions
from layerknn.journal.journal import Journal
from layerknn.repository import Repository

KEY = "learning"
_SPAN = 10**12


@dataclass(frozen=True)
class LearnCursor:
    """One run's place in one journal.

    Attributes:
        slot: Tells this journal's rows from the training data's, and from another journal's.
        change: The journal's last change of an answer that has been learnt.
        action: The key of the last action by then, which an older copy of the journal lacks.
        since: The first record after the last drift, `fit` or `calibrate`.
        outdated: Whether the held-out data is from before that.
        compared: How many spot checks since then the detector's reference for drift is made of.
        start: The first call whose spot checks may calibrate. Older ones may have been fitted on.
    """

    slot: int
    change: int = 0
    action: str = ""
    since: int = 0
    outdated: bool = False
    compared: int = 0
    start: int = 0

    @classmethod
    def of(cls, folder: Repository, identity: str) -> Self:
        journals = folder._metadata.get(KEY, {}).get("journals", {})
        if identity in journals:
            return cls(**journals[identity])
        slot, taken = 0, {entry["slot"] for entry in journals.values()}
        while slot in taken or cls(slot).owns(folder.ids).any():
            slot += 1
        return cls(slot, outdated=any(entry["outdated"] for entry in journals.values()))

    def checked(self, journal: Journal) -> str:
        """Refuses a journal whose record numbers may now mean other inputs. Gives its last key."""
        with journal.database.reading() as connection:
            if self.action and decisions.serial_of(connection, self.action) is None:
                raise Error(
                    f"{journal.path} is an older copy than the one that this run has learnt from. "
                    "Restore the run folder from the same backup, or begin a new journal."
                )
            query = "SELECT key FROM actions ORDER BY serial DESC LIMIT 1"
            return (connection.execute(query).fetchone() or [""])[0]

    def keep(self, metadata: dict[str, Any], identity: str) -> None:
        metadata.setdefault(KEY, {}).setdefault("journals", {})[identity] = asdict(self)

    def row_ids(self, numbers: Iterable[int], like: np.ndarray) -> np.ndarray:
        """The ids of these records' rows: −12 beside integers, and "review-12" beside texts."""
        if like.dtype.kind == "i":
            return -np.fromiter(numbers, np.int64) - self.slot * _SPAN
        return np.array([f"{self._prefix}{number}" for number in numbers], str)

    def owns(self, ids: np.ndarray) -> np.ndarray:
        """Which of `ids` are of that form."""
        if ids.dtype.kind == "i":
            return (ids < -self.slot * _SPAN) & (ids > -(self.slot + 1) * _SPAN)
        return np.strings.startswith(ids, self._prefix)

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        """The records of those of `ids` that are of that form."""
        own = ids[self.owns(ids)]
        if ids.dtype.kind == "i":
            return -own - self.slot * _SPAN
        tails = (name.removeprefix(self._prefix) for name in own.tolist())
        return np.array([int(tail) for tail in tails if tail.isdecimal()], np.int64)

    @property
    def _prefix(self) -> str:
        return f"review{self.slot + 1 if self.slot else ''}-"


def start_of(folder: Repository, journal: Journal) -> tuple[int, bool]:
    """The `since` and `outdated` of the last `learn` from this journal."""
    journals = folder._metadata.get(KEY, {}).get("journals", {})
    found = journals.get(journal.identity(create=False))
    return (found["since"], found["outdated"]) if found else (0, False)


def made(folder: Repository, detector: Detector) -> bool:
    """Whether `judge` comes from `learn`, and not from the user's own fit or calibration."""
    return folder._metadata.get(KEY, {}).get("detector") == detector._digest


def stamp(metadata: dict[str, Any]) -> int:
    """Goes up with every `learn`, undo and erasure that changes the run."""
    return metadata.get(KEY, {}).get("count", 0)


def advance(metadata: dict[str, Any], **entries: Any) -> None:
    """Counts a change, so that serving processes follow it."""
    state = metadata.setdefault(KEY, {})
    state.update(entries, count=state.get("count", 0) + 1)
