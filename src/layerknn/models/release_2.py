"""The models that release 2.0 called otherwise than their libraries do.

Its runs were calibrated on what it made of a model. Where that was not the model's own prediction,
no figure of such a run holds for the model, so the run is refused.
"""

from copy import copy
from functools import partial

import numpy as np

from layerknn.core.errors import Error
from layerknn.data.batches import Batch
from layerknn.models.calling import Caller
from layerknn.models.estimators import Estimator
from layerknn.models.label_words import LabelWords
from layerknn.models.networks.recipe import Recipe
from layerknn.models.preprocessors import Preparer
from layerknn.models.sentence import CrossScorer, Headed, prompt_of


def resumed(model: Caller | Preparer, recipe: Recipe, where: object) -> Caller | Preparer:
    """`model` as a run of release 2.0 needs it."""
    if overlooked := _overlooked(model, recipe):
        raise Error(
            f"{where} was built by layerknn 2.0, which overlooked {overlooked}. Its figures are "
            "therefore not those of this model. Build the run again, and fit it again."
        )
    if isinstance(model, Preparer) and model.own_tokens:  # Its probe has no further padding.
        model.own_tokens = partial(model.own_tokens, padding=False)
    if isinstance(model, LabelWords):  # It keeps to the words as they were typed.
        model = copy(model)
        model._spellings, model._beginnings = [model._words], {model._words[0][0]: 0}
        model._ending = model._tokenizer.eos_token_id or 0
    return model


def _overlooked(model: Caller | Preparer, recipe: Recipe) -> str | None:
    if isinstance(model, Preparer):
        return "the model's prompt or its tokenizer's options" if _tokenises_apart(model) else None
    if isinstance(model, CrossScorer):
        return "the cross-encoder's further modules or its activation"
    if isinstance(model, LabelWords) and _answers_apart(model):
        return "how the language model begins or ends its answer"
    if not isinstance(model, Headed) or recipe.framework != model.framework:
        return None
    if model.head is None and prompt_of(model.native):
        pooled = all(getattr(module, "include_prompt", True) for module in model.native)
        return None if pooled else "that the model leaves its prompt out of the pooling"
    if isinstance(model.head, Estimator) and _decides_apart(model.head, recipe.layers[0].width):
        return "that the head's predict may answer against its highest score"
    return None


def _tokenises_apart(preparer: Preparer) -> bool:
    if preparer.own_tokens is None:
        return False
    # An empty text shows prompts and special tokens.
    own = preparer.own_tokens("", None, padding=False)["input_ids"][0].tolist()
    return own != preparer.tool("")["input_ids"]


def _answers_apart(model: LabelWords) -> bool:
    asked, tokenizer = model._written("text", "text"), model._tokenizer
    gap = "" if asked[-1].isspace() else " "
    if model._opening or model._tokens_of(model._spoken, gap) != model._words:
        return True
    if not model._chat and asked.endswith(tuple(tokenizer.added_tokens_encoder)) and gap:
        return model._tokens_of(model._spoken, "") != model._words
    # Only in a chat does the end of the text follow a word.
    words = model._words
    return not model._chat and any(x != y and x == y[: len(x)] for x in words for y in words)


def _decides_apart(head: Estimator, width: int) -> bool:
    """Tries vectors of many directions and lengths."""
    if getattr(head.native, "n_features_in_", width) != width or head.classes() is None:
        return False
    noise = np.random.default_rng(0).normal(size=(2_000, width))
    batch = Batch((noise * np.geomspace(1e-3, 10, len(noise))[:, None]).astype(np.float32))
    if head.stated(batch) is None:
        return False
    # The margin lets ties pass, which a vote of neighbours or trees may break in either way.
    return not np.allclose(head(batch)[1], head.decided(batch), rtol=1e-3, atol=1e-3)
