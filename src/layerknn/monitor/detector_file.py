"""The detector in a run folder, which several processes may want to replace."""

from layerknn.detect import Detector
from layerknn.errors import Error
from layerknn.repository import Repository
from layerknn.store import folder, manifest

DETECTOR_FILE = "detector.json"


class DetectorFile:
    """Keeps a monitor with an outdated view of its folder from undoing another writer's work."""

    def __init__(self, repository: Repository) -> None:
        self.path = repository.path / DETECTOR_FILE
        self._repository = repository
        self._seen = self._stamp()

    def check(self, amending: bool) -> None:
        """Refuses if the rows have changed, or the detector that the caller is `amending`."""
        run = self._repository.path
        same_rows = manifest.read(run).revision == self._repository._origin.revision
        if not same_rows or (amending and self._stamp() != self._seen):
            raise Error(
                f"Another writer has changed the {'detector' if same_rows else 'rows'} in {run} "
                "since it was opened. Open it again, and repeat this step."
            )

    def save(self, detector: Detector, amending: bool) -> None:
        with folder.locked(self._repository.path):
            self.check(amending)
            detector.save(self.path)
            self._seen = self._stamp()

    def _stamp(self) -> tuple[int, ...] | None:
        """Differs after every save, which puts a new file in place."""
        if not self.path.exists():
            return None
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
