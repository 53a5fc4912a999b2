"""What a run folder remembers of its classifier, and how that is made again on opening."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either, Error, Option
from layerknn.data.layout import Layout
from layerknn.models import encoders, kinds, views
from layerknn.models.answers import Answers
from layerknn.models.calling import Caller
from layerknn.models.classifier import Classifier
from layerknn.models.network import PREPROCESSOR, Network
from layerknn.models.networks.capturer import Capturer
from layerknn.models.networks.frameworks import adapt
from layerknn.models.networks.recipe import Recipe
from layerknn.models.opaque import Opaque
from layerknn.models.planning import device_of, load_views
from layerknn.models.probe import Probe
from layerknn.models.standardising import Standardiser

VERSION = 1


def to_json(classifier: Classifier) -> dict[str, Any] | None:
    """Plain values, never a pickle. None for a network alone, which its recipe describes."""
    model, encoder = classifier.model, classifier.encoder
    content: dict[str, Any] = {}
    if isinstance(model, Opaque):
        standardiser = model.standardiser and asdict(model.standardiser)
        content |= {"values": model.classes.values, "inputs": standardiser, "bare": model.bare}
    if encoder:
        described = {"name": encoder.name, "span": encoder.span, "layer": encoder.layer}
        content["encoder"] = described | {"widths": list(classifier.encoded.items())}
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


def restore(
    model: Any,
    recipe: Recipe,
    stored: Mapping[str, Any] | None,
    names: Sequence[str] | None,
    columns: Sequence[str] | None,
    where: object,
    encoder: Any = None,
    changes: Any = None,
    device: Any = None,
) -> Classifier:
    """The classifier of the folder `where`, which has class `names` and feature `columns`."""
    content = dict(stored or {"version": VERSION})
    if content.get("version") != VERSION:
        raise Error(f"{where} was built by a newer layerknn. Upgrade layerknn.")
    try:
        classes = Classes(recipe.classes, names, content.get("values"))
        layout = Layout(**content["layout"]) if stored else Layout("any", columns)
        standardiser = Standardiser(**content["inputs"]) if content.get("inputs") else None
        probe = Probe(**content["probe"]) if stored else Probe(None, {})
        widths = dict(content["encoder"]["widths"]) if "encoder" in content else {}
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"The manifest of {where} is damaged ({error!r}). Build it again.") from error
    found = kinds.recognise(model, names)
    core: Network | Opaque
    if isinstance(found, Caller):
        found, layout = _with_columns(found, layout)
        _check_kind(found.framework, recipe, where)
        core = Opaque(found, classes, recipe, standardiser, bool(content.get("bare")))
    else:
        adapted = adapt(found.model)
        _check_kind(adapted.framework, recipe, where)
        core = Network(Capturer(adapted, recipe), found.serving(adapted, recipe.pool))
        if probe.covers(PREPROCESSOR):
            with suppress(Error):  # The caller may prepare the samples from now on.
                core.preparer.find_tool()
    seen = load_views(_views(content.get("views", []), changes, where), core)
    second = _encoder(content.get("encoder"), encoder, device or device_of(core), where)
    classifier = Classifier(core, classes, layout, second, widths, seen, probe)
    classifier.check(where)
    return classifier


def _with_columns(caller: Caller, layout: Layout) -> tuple[Caller, Layout]:
    """The answers may be in columns with other names than they were."""
    if not (caller.answers and layout.answers):
        return caller, layout
    if len(caller.answers) == 1:
        caller = Answers(caller.answers[0], layout.answers[1:])
    return caller, replace(layout, answers=caller.answers)


def _check_kind(framework: str, recipe: Recipe, where: object) -> None:
    if framework != recipe.framework:
        raise ArgumentError(
            f"{where} was built with a {recipe.framework} model, and this is a {framework} model. "
            "Pass that one, or build again with this one."
        )


def _encoder(stored: Any, given: Any, device: Any, where: object) -> encoders.Encoder | None:
    if stored is None:
        if given is not None:
            raise ArgumentError(
                f"{where} was built without an encoder. Leave out ",
                Option("encoder"),
                ", or build again with it.",
            )
        return None
    if given is None and stored["name"] is None:
        raise ArgumentError(
            f"{where} was built with a function as its encoder, which a folder cannot keep. ",
            Either("Give it again with encoder=.", "Give it with --encoder module:function."),
        )
    encoder = encoders.load(stored["name"] if given is None else given, device)
    encoder.span, encoder.layer = stored["span"], stored["layer"]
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
