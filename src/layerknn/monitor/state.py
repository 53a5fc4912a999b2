"""What a monitor works with at one moment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, Error, warn
from layerknn.core.observation import Observation
from layerknn.data.previewer import Previewer
from layerknn.data.streams import Data
from layerknn.detector.detector import Detector, judge_of
from layerknn.detector.judge import Judge
from layerknn.journal.journal import Journal
from layerknn.models.classifier import Classifier
from layerknn.monitor import observing
from layerknn.monitor.observing import Wanted
from layerknn.repository import Repository
from layerknn.run import RunFolder
from layerknn.search import options
from layerknn.search.options import SearchOptions

_UNFITTED = "There is no detector yet. Run fit on held-out data first."


@dataclass(frozen=True, eq=False)
class State:
    """A run folder, its model and its detector, which belong together.

    Each call of a monitor reads its state once, so another thread may put a new one in its place.

    Attributes:
        unfitted: Why there is no detector, if there is none.
    """

    folder: RunFolder
    repository: Repository
    classifier: Classifier
    previewer: Previewer | None
    batch_size: int
    journal: Journal
    detector: Detector | None = None
    unfitted: str = _UNFITTED

    @classmethod
    def of(
        cls, folder: RunFolder, classifier: Classifier, batch_size: int, journal: Any = None
    ) -> Self:
        """With the detector that the folder has."""
        previewer = Previewer(classifier.model.native) if folder.keeps_previews else None
        size = checks.whole_number(batch_size, "batch_size")
        kept = Journal.of(folder, journal)
        return cls(folder, Repository(folder), classifier, previewer, size, kept).moved_to(folder)

    def moved_to(self, folder: RunFolder) -> Self:
        """The same model, with the rows and the detector of `folder`."""
        detector, unfitted = None, _UNFITTED
        if file := folder.detector_file:
            try:
                detector = Detector.load(file)
            except Error as error:  # Fitting again is the remedy, and needs a monitor.
                unfitted = str(error)
                warn(error)
        changed: Any = {"folder": folder, "repository": Repository(folder), "detector": detector}
        return replace(self, unfitted=unfitted, **changed)

    @property
    def judge(self) -> Judge:
        """What the detector has learnt, for a step that needs one."""
        if self.detector is None:
            raise Error(self.unfitted)
        return judge_of(self.detector)

    def keeping(self, judge: Judge, amending: bool) -> Self:
        """Saves `judge` as the run's detector."""
        self.folder.save_detector(judge.save, amending)
        return replace(self, detector=Detector(judge))

    def options(self, given: SearchOptions) -> SearchOptions:
        """The search mode is the detector's, unless `given` says otherwise."""
        if "ids" in given:
            raise ArgumentError(
                "Only a build takes ids=. Here, give the ids in a dictionary with the inputs: "
                '{"x": inputs, "id": ids}.'
            )
        options.check(given)
        return {"approximate": bool(self.detector and self.judge.origin.approximate), **given}

    def observe(self, data: Any, wanted: Wanted) -> Iterator[Observation]:
        """The user's data, block by block."""
        return observing.observe(self.folder, self.classifier, Data(data, self.batch_size), wanted)

    def observe_for(self, data: Any, search: SearchOptions, **more: Any) -> Iterator[Observation]:
        """The same, as the detector needs it. `more` are further fields of `Wanted`."""
        judge = self.judge
        more.setdefault("evidence", judge.needs_evidence)
        return self.observe(data, Wanted(judge.k, self.options(search), judge.observe, **more))
