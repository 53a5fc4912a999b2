"""Fits and calibrates a run's detector on labelled data."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any

from layerknn.core import checks
from layerknn.core.errors import Either, Option, warn
from layerknn.core.observation import Observation, concatenate
from layerknn.core.outputs import KINDS
from layerknn.detector import leaks, splitting
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.saving import METHODS
from layerknn.learning import heldout
from layerknn.monitor.observing import Wanted
from layerknn.monitor.state import State
from layerknn.search.options import SearchOptions


def fit(
    state: State,
    data: Any,
    k: int,
    method: str,
    output_kind: str,
    search: SearchOptions,
    **guarantees: Any,
) -> State:
    """`guarantees` are the arguments of `Detector.calibrate`."""
    checks.choice(method, "method", METHODS)
    checks.choice(output_kind, "output_kind", ["auto", *KINDS])
    folder, asked = state.folder, guarantees_of(state, Guarantees(), guarantees)
    folder.check_current(amending=False)
    search = state.options(search)
    # A search for nothing refuses a bad k or option before the slow work.
    folder.rows.search(state.classifier.join([]), k, search)
    read, layers = partial(Observation.of, kind=output_kind), list(folder.rows.widths)
    wanted = Wanted(k, search, read, labels=True, layers=layers, evidence=method == "evidence")
    keeper = heldout.Keeper()
    seen = concatenate([keeper.tap(block) for block in state.observe(data, wanted)])
    leaks.warn_if_training_data(seen.table)
    judge = splitting.fitted(seen, method, asked)
    if state.detector:
        _warn_of_lost_guarantees(state.judge.asked, asked)
    state = state.keeping(judge, amending=False)
    keeper.save(folder, judge)
    return state


def calibrate(state: State, data: Any, search: SearchOptions, **guarantees: Any) -> State:
    """Proves the detector's guarantees again, with `guarantees` in place of the earlier ones."""
    asked = guarantees_of(state, state.judge.asked, guarantees)
    asked.require_any()
    state.folder.check_current(amending=True)
    seen = concatenate(list(state.observe_for(data, search, labels=True)))
    return state.keeping(state.judge.calibrated(seen, asked), amending=True)


def guarantees_of(state: State, earlier: Guarantees, given: Mapping[str, Any]) -> Guarantees:
    """`earlier` with a user's arguments, in which a number means the class that it does as a label.

    That is not the index if a model calls its classes by numbers of its own, such as −1 and 1.
    """
    classes, given = state.classifier.classes, dict(given)

    def index(key: Any) -> Any:
        if isinstance(key, tuple | frozenset):
            return tuple(map(index, key))
        return int(classes.indices([key], 1)[0]) if isinstance(key, Real) else key

    for name in ("class_risk", "class_miss"):
        if classes.values and isinstance(given.get(name), Mapping):
            given[name] = {index(key): limit for key, limit in given[name].items()}
    return earlier.amended(given, state.folder.classes, state.folder.class_names)


def _warn_of_lost_guarantees(old: Guarantees, new: Guarantees) -> None:
    lost: list[object] = []
    for name, value in old.arguments().items():
        if name not in {*new.arguments(), "confidence_level"}:
            whole = isinstance(value, float | str)
            flag = Either(name, f"--{name.replace('_', '-')}")
            lost += [" and ", Option(name, value) if whole else flag]
    if lost:
        remedy = ", and the new one has not. To keep a guarantee, give it to fit again."
        warn("The previous detector had ", *lost[1:], remedy)
