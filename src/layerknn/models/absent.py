"""What takes the place of the model in a run that has none."""

from layerknn.core.outputs import NO_MODEL
from layerknn.core.tasks import SINGLE
from layerknn.data.batches import Batch
from layerknn.models.calling import Caller


class Absent(Caller):
    """It is never called, and its outputs have no columns. The rows and their labels classify."""

    framework = NO_MODEL
    tasks = (SINGLE,)
    absent = True

    def __init__(self) -> None:
        super().__init__(None)

    def can_answer(self, batch: Batch) -> bool:
        return False
