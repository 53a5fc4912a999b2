"""The run folder: everything about it that is not rows."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from layerknn.core import checks
from layerknn.core.errors import Error
from layerknn.data.settings import Settings
from layerknn.models.networks.recipe import Recipe
from layerknn.rows import StoredRows
from layerknn.store import attachments, folder, manifest

DETECTOR_FILE = attachments.DETECTOR
# The keys of the manifest's metadata.
RECIPE, PREVIEWS, FEATURE_NAMES = "capture", "previews", "feature_names"


class RunFolder:
    """Knows how a folder's rows were made, what its classes are and where its detector is.

    It also keeps a process with an outdated view from undoing another writer's work.
    """

    def __init__(self, rows: StoredRows) -> None:
        self.rows = rows
        self.path = rows.path
        self._detector = rows.path / DETECTOR_FILE
        attachments.current(self.path, DETECTOR_FILE)
        self._seen = self._stamp()

    @classmethod
    def open(cls, path: Any) -> Self:
        return cls(StoredRows.open(path))

    @property
    def metadata(self) -> dict[str, Any]:
        return self.rows.state.manifest.metadata

    @property
    def recipe(self) -> Recipe | None:
        """How the model is captured. A folder that was filled from arrays has none."""
        return Recipe.from_json(self.metadata[RECIPE]) if RECIPE in self.metadata else None

    @property
    def settings(self) -> Settings:
        """How the model and the data files are loaded."""
        return Settings.from_metadata(self.metadata, self.path)

    @property
    def keeps_previews(self) -> bool:
        return bool(self.metadata.get(PREVIEWS))

    @property
    def feature_names(self) -> list[str] | None:
        return self.metadata.get(FEATURE_NAMES)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        names = self.rows.state.manifest.class_names
        return None if names is None else tuple(names)

    @property
    def classes(self) -> int:
        """The number of classes, by their names or by the model. Without either, the limit."""
        if self.class_names:
            return len(self.class_names)
        return recipe.classes if (recipe := self.recipe) else checks.MAX_CLASSES

    @property
    def detector_file(self) -> Path | None:
        """The saved detector, if there is one."""
        file = attachments.current(self.path, DETECTOR_FILE)
        return file if file.exists() else None

    @property
    def detector_changed(self) -> bool:
        """Whether another writer has saved a detector since this object saw the folder."""
        return self._stamp() != self._seen

    def check_current(self, amending: bool) -> None:
        """Refuses if the rows have changed, or the detector that the caller is `amending`."""
        same_rows = manifest.read(self.path).revision == self.rows.origin.revision
        if not same_rows or (amending and self.detector_changed):
            raise Error(
                f"Another writer has changed the {'detector' if same_rows else 'rows'} in "
                f"{self.path} since it was opened. Open it again, and repeat this step."
            )

    def save_detector(self, save: Callable[[Path], None], amending: bool) -> None:
        """Has `save` replace the detector's file, under the writers' lock."""
        with folder.locked(self.path):
            self.check_current(amending)
            save(self._detector)
            self._seen = self._stamp()

    def _stamp(self) -> tuple[int, ...] | None:
        """Differs after every save, which puts a new file in place."""
        status = self._detector.stat() if self._detector.exists() else None
        return status and (status.st_ino, status.st_mtime_ns, status.st_size)
