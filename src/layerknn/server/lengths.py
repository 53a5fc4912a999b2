"""Groups the texts of a batch by their length, since a network pads all to the longest.

On a CPU the padding costs as much as the words, so one long text would slow all other requests.
"""

from collections.abc import Iterator, Sequence

from layerknn.models.classifier import Classifier
from layerknn.models.network import Network

# One more forward pass of a small transformer costs about as much as so many characters.
PASS_CHARACTERS = 250


def matter(classifier: Classifier) -> bool:
    """Whether the model is a network on the CPU. An accelerator gains more from large batches."""
    if not isinstance(model := classifier.model, Network):
        return False
    weights = model.native.parameters() if hasattr(model.native, "parameters") else ()
    return all(weight.device.type == "cpu" for weight in weights)


def group_sizes(lengths: Sequence[int]) -> Iterator[int]:
    """Cuts increasing `lengths` wherever that saves more padding than another pass costs."""
    savings = ((count * (lengths[-1] - length), count) for count, length in enumerate(lengths, 1))
    saved, count = max(savings)
    if saved > PASS_CHARACTERS:
        yield from group_sizes(lengths[:count])
        yield from group_sizes(lengths[count:])
    else:
        yield len(lengths)
