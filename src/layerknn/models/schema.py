"""What a run folder remembers of its classifier, and how that is made again on opening.

The manifest has the entry `classifier` unless the model is a network of one class that got ready
inputs and has no encoder or views. Beside its `version`, it has:

- `layout`: the fields of `InputLayout`, which are the form in which the model gets a batch.
- `values`: what the model calls its classes, and `bare`: whether it gives them without scores.
- `inputs`: the fields of the `Standardiser`. A digest of two digits stands for every rare category
  whose digest begins so.
- `encoder`: its `name`, or null for a function, the start of its layers' names in `layer`, their
  `widths`, and the `span` from black to white of image arrays.
- `views`: their names, or null for a function.
- `probe`: a `description` of 16 made-up samples, and up to 8 numbers of `results` for each from the
  model, the preprocessor, the encoder and the views. A description with the key `common` holds none
  of the user's words but categories that so many samples share.
- `task`, unless that is single. Several labels add the fields of `ScoreScale`, which are
  `thresholds`, `probabilities` and `imposed`. A token classifier adds its `tags` in its order.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either, Error, Option
from layerknn.core.outputs import NO_MODEL
from layerknn.core.tasks import ENTITIES, MULTILABEL, SINGLE
from layerknn.data import settings as stored_settings
from layerknn.data.batches import Batch
from layerknn.data.layout import InputLayout
from layerknn.data.settings import Settings
from layerknn.models import encoders, intake, specs, views
from layerknn.models.callers import Answers, Caller
from layerknn.models.classifier import (
    PREPROCESSOR,
    Classifier,
    Network,
    WordClassifier,
    described,
    device_of,
    load_views,
)
from layerknn.models.entities import Scheme, Tagger
from layerknn.models.estimators import Estimator
from layerknn.models.label_words import LabelWords
from layerknn.models.multilabel import Labeller
from layerknn.models.networks.capturer import Capturer
from layerknn.models.networks.recipe import CaptureRecipe
from layerknn.models.opaque import Opaque
from layerknn.models.options import IMAGE_OPTIONS, PREPROCESSING, ModelOptions
from layerknn.models.preprocessors import Preparer
from layerknn.models.probe import Probe
from layerknn.models.scores import ScoreScale, checked_thresholds
from layerknn.models.standardiser import Standardiser
from layerknn.models.wrappers import CrossScorer, Headed, prompt_of

# Version 1 is that of release 2.0, which called some models and encoders in its own way.
VERSION = 2


@dataclass(frozen=True)
class GivenAgain:
    """What a user gives again on opening a run. Without a `model`, the run's own is loaded."""

    model: Any = None
    encoder: Any = None
    views: Any = None
    options: ModelOptions = field(default_factory=ModelOptions)


@dataclass(frozen=True)
class Remembered:
    """What a run folder says about its classifier.

    Attributes:
        classifier: What `to_json` gave.
        metadata: All of the manifest's, which has the settings.
        class_names: The model's.
        columns: The names of the features.
        classes: The run's, which may have changed since.
    """

    folder: Path
    recipe: CaptureRecipe
    classifier: Mapping[str, Any] | None
    metadata: Mapping[str, Any]
    class_names: Sequence[str] | None
    columns: Sequence[str] | None
    classes: Classes


class _StoredEncoder(msgspec.Struct):
    name: str | None
    span: list[list[float]] | None
    layer: str
    widths: list[tuple[str, int]]


class _StoredProbe(msgspec.Struct):
    description: Any
    results: dict[str, list[list[float]]]


class _Stored(msgspec.Struct):
    layout: InputLayout
    probe: _StoredProbe
    version: int = VERSION
    values: list[str | bool | int | float] | None = None
    inputs: Standardiser | None = None
    bare: bool = False
    encoder: _StoredEncoder | None = None
    views: list[str | None] = []
    task: Literal["single", "multilabel", "entities"] = "single"
    thresholds: tuple[float, ...] | None = None
    probabilities: bool = False
    imposed: bool = False
    tags: list[str] | None = None


def to_json(classifier: Classifier) -> dict[str, Any] | None:
    """Plain values, never a pickle. None for a network alone, which its recipe describes."""
    model, encoder = classifier.model, classifier.encoder
    content: dict[str, Any] = {}
    if isinstance(model, Opaque):
        standardiser = model.standardiser and asdict(model.standardiser)
        content |= {"values": model.classes.values, "inputs": standardiser, "bare": model.bare}
    if classifier.classes.task != SINGLE:
        content["task"] = classifier.classes.task
    if isinstance(model, Network | Labeller) and model.scale:
        content |= asdict(model.scale) | {"values": classifier.classes.values}
    if isinstance(model, Tagger) and model.scheme:
        content["tags"] = model.scheme.tags
    if encoder:
        named = {"name": encoder.name, "span": encoder.span, "layer": encoder.layer}
        content["encoder"] = named | {"widths": list(classifier.encoded.items())}
    if classifier.views:
        content["views"] = [view.name for view in classifier.views]
    if not (content or classifier.layout.pairs or classifier.subjects):
        return None
    shared = {"layout": asdict(classifier.layout), "probe": classifier.probe.to_json()}
    return {"version": VERSION, **content, **shared}


def continues(classifier: Classifier, stored: Any, mine: Any) -> bool:
    """Whether two results of `to_json`, read back from JSON, describe the same classifier."""
    if stored is None or mine is None:
        return stored is mine
    if {**stored, "probe": None} != {**mine, "probe": None}:
        return False
    return classifier.probe.agrees_with(Probe(**stored["probe"]), classifier.subjects)


def restore(run: Remembered, given: GivenAgain) -> Classifier:
    """The classifier that `run` was built with. Another model, encoder or view is refused."""
    where, recipe, stored = run.folder, run.recipe, _read(run)
    built_with = Settings.from_metadata(run.metadata, where)
    model = specs.remembered(built_with, where) if given.model is None else given.model
    found, settings = specs.load(model, built_with, given.options, run.class_names)
    if stored.version == 1:
        found = _as_in_release_2(found, recipe, where)
    count = recipe.classes // 2 if stored.task == ENTITIES else recipe.classes
    classes = Classes(
        count, run.class_names, stored.values, task=stored.task, thresholds=stored.thresholds
    )
    layout, scale = stored.layout, _scale(stored, given.options, classes, where)
    probe, ahead = Probe(stored.probe.description, stored.probe.results), None
    core: Network | Opaque
    if isinstance(found, Caller):
        found, layout = _with_columns(found, layout)
        _check_kind(found.framework, recipe, where)
        fields = found, classes, recipe, stored.inputs, stored.bare
        if stored.task == ENTITIES:
            core = Tagger(*fields, scheme=Scheme(stored.tags) if stored.tags else None)
        else:
            core = Labeller(*fields, scale=scale) if scale else Opaque(*fields)
    else:
        _check_kind(found.adapted.framework, recipe, where)
        if _was_prepared_ahead(run, probe):
            settings = replace(settings, function_form="plain")
            ahead = found
        found.serve(settings, recipe.pool)
        _resume_preparing(found, built_with, probe, bool(ahead))
        preparer = found.with_tool(None) if ahead else found
        core = Network(Capturer(found.adapted, recipe), preparer, scale)
    changes = load_views(_views(stored.views, given.views, where), core)
    device = given.options.device or device_of(core)
    encoder = _encoder(stored.encoder, given.encoder, device, where, stored.version > 1)
    widths = dict(stored.encoder.widths) if stored.encoder else {}
    kind = WordClassifier if stored.task == ENTITIES else Classifier
    classifier = kind(core, classes, layout, encoder, widths, changes, probe, settings, ahead)
    classifier = classifier.in_classes(run.classes)
    classifier.check(where)
    return classifier


def _read(run: Remembered) -> _Stored:
    if run.classifier is None:
        return _Stored(InputLayout("any", run.columns), _StoredProbe(None, {}))
    if run.classifier.get("version") not in (1, VERSION):
        raise Error(f"{run.folder} was built by a newer layerknn. Upgrade layerknn.")
    try:
        return msgspec.convert(run.classifier, _Stored)
    except msgspec.ValidationError as error:
        raise Error(
            f"The manifest of {run.folder} is damaged ({error}). Build it again."
        ) from error


def _scale(
    stored: _Stored, options: ModelOptions, classes: Classes, where: object
) -> ScoreScale | None:
    """That of a multi-label model. Other thresholds would make it another model."""
    if checked_thresholds(options.thresholds, classes) not in (None, stored.thresholds):
        raise ArgumentError(
            f"{where} was built without these thresholds, and remembers its own. Leave out ",
            Option("thresholds"),
            ", or build again with them.",
        )
    if stored.task != MULTILABEL:
        return None
    return ScoreScale(stored.probabilities, stored.thresholds, stored.imposed)


def _was_prepared_ahead(run: Remembered, probe: Probe) -> bool:
    """Whether the command line of release 2.0 or earlier prepared this network's samples.

    Only it wrote settings of version 1 or 2. It left a pipeline's samples to the probed
    preprocessor, as Python did.
    """
    version = run.metadata.get(stored_settings.KEY, {}).get("version")
    return version in (1, 2) and not probe.covers(PREPROCESSOR)


def _resume_preparing(preparer: Preparer, built_with: Settings, probe: Probe, ahead: bool) -> None:
    """Holds the preparer to the run's preprocessing, unless the user has asked for another."""
    settings = preparer.settings
    for name in PREPROCESSING:
        if getattr(settings, name) != getattr(built_with, name):
            probe.results.pop(PREPROCESSOR, None)
            kind = "image" if name in IMAGE_OPTIONS else "text"
            if built_with.input_kind == kind or getattr(built_with, name):
                intake.warn_of_change(name)
    preparer.guesses = not (probe.covers(PREPROCESSOR) or built_with.input_kind == "image")
    if ahead or probe.covers(PREPROCESSOR):
        with suppress(Error):  # The caller may prepare the samples from now on.
            preparer.find_tool()


def _with_columns(caller: Caller, layout: InputLayout) -> tuple[Caller, InputLayout]:
    """The answers may be in columns with other names than they were."""
    if not (caller.answers and layout.answers):
        return caller, layout
    if len(caller.answers) == 1:
        caller = Answers(caller.answers[0], layout.answers[1:])
    return caller, replace(layout, answers=caller.answers)


def _check_kind(framework: str, recipe: CaptureRecipe, where: object) -> None:
    if framework != recipe.framework:
        remedy = "Leave it out" if recipe.framework == NO_MODEL else "Pass that one"
        raise ArgumentError(
            f"{where} was built with {described(recipe.framework)}, and this is "
            f"{described(framework)}. {remedy}, or build again with this one."
        )


def _encoder(
    stored: _StoredEncoder | None, given: Any, device: Any, where: object, whole: bool
) -> encoders.Encoder | None:
    if stored is None:
        if given is not None:
            raise ArgumentError(
                f"{where} was built without an encoder. Leave out ",
                Option("encoder"),
                ", or build again with it.",
            )
        return None
    if given is None and stored.name is None:
        raise ArgumentError(
            f"{where} was built with a function as its encoder, which a folder cannot keep. ",
            Either("Give it again with encoder=.", "Give it with --encoder module:function."),
        )
    encoder = encoders.load(stored.name if given is None else specs.encoder(given), device, whole)
    encoder.span, encoder.layer = stored.span, stored.layer
    return encoder


def _views(stored: list[str | None], given: Any, where: object) -> list[Any]:
    """The functions alone may be given, since the names are remembered."""
    found = views.listed(given)
    functions = [view for view in found if callable(view)]
    if len(functions) == stored.count(None) and (
        found == functions or [None if callable(view) else view for view in found] == stored
    ):
        return [name or functions.pop(0) for name in stored]
    if not stored:
        raise ArgumentError(
            f"{where} was built without views. Leave out ", Option("views"), ", or build again."
        )
    listed = ", ".join(f'"{name}"' if name else "a function" for name in stored)
    remedy = Either("Give the same again with views=.", "Give the same again in Python.")
    raise ArgumentError(
        f"{where} was built with the views [{listed}]. ",
        *(["A folder cannot keep a function. ", remedy] if None in stored else ["Leave them out."]),
    )


def _as_in_release_2(
    model: Caller | Preparer, recipe: CaptureRecipe, where: object
) -> Caller | Preparer:
    """`model` as a run of release 2.0 needs it, which called some otherwise than their libraries.

    Its runs were calibrated on what it made of a model. Where that was not the model's own
    prediction, no figure of such a run holds for the model, so the run is refused.
    """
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


def _overlooked(model: Caller | Preparer, recipe: CaptureRecipe) -> str | None:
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
