"""Notices that a model, an encoder or a view has changed, by trying it on made-up samples.

A digest of the weights cannot see an adapter that is switched, or code that has changed. A run
stores a network's `Response` in its recipe, and one `Probe` of everything else.

The samples are described in plain values, and these outlive the removal of any row. So they hold
nothing of one sample: numbers are drawn from each column's spread, categories are among the common
ones, texts consist of our own words and the classes' names, and images and sounds are noise.
"""

import os
import re
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from PIL import Image

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Error, require, warn
from layerknn.data import media
from layerknn.data.batches import RAW_KEYS, Batch
from layerknn.models.networks.pooling import gaps

COUNT = 16
# So many samples have to share a value before a run keeps it, or a digest of it.
COMMON = 20
MOST_COLUMNS = 512
ENTRIES = 50
LONGEST_SIDE, LONGEST_SECONDS = 1_024, 30
# A model of words notices only those that it knows, so these span many subjects and languages.
_OWN_WORDS = """
the a an my our your this that is was are be have has had do did not no yes very too and or but if
why how when what where who can cannot will would should please help i you it we they he she of to
in on at for with from about after before again still never always more less only all some thanks
good bad great terrible awful excellent poor best worst love hate like happy angry sad sorry nice
boring funny amazing disappointed recommend worth waste easy hard fast slow cheap expensive new old
wrong right broken damaged missing lost stolen late early urgent free important quality problem
money card account order payment pay paid price fee charge charged bill billing invoice refund cost
credit debit bank loan transfer balance cash tax insurance claim contract subscription cancel plan
discount offer sale buy sell bought purchase return exchange receipt customer service support staff
complaint request question issue delivery deliver shipping ship parcel package address track arrived
delay courier store shop product item size stock warranty repair replace install update upgrade
login log password reset locked access email phone message call code number name user security app
error bug crash fail failed screen page website link click download data file server network device
computer software internet battery work working stop change open close send sent need want get know
time day week month year today tomorrow date hour home house room hotel flight travel ticket booking
car train city country world people family child friend school job team company business market
news report government law court police election president war game sport match player win won prize
film movie book story music song show food restaurant water weather health doctor patient pain
hospital treatment study research science energy spam scam fraud winner 0 1 2 10 100 2020 $5 50% ! ?
der die und nicht ich ist bitte rechnung le la et pas je est merci commande el que por una gracias
pedido il che non grazie não obrigado het een niet och inte nie jest ve bir не и это في من 的 不 は
""".split()  # noqa: SIM905
SKETCHED = 8
# A check that computes for under the first, and takes under the second, runs in every call.
ALWAYS_CPU_SECONDS, LOCAL_SECONDS = 0.01, 0.25
TIME_SHARE = 0.01
LARGE_CALL = 32
# The longest that a network goes unchecked.
MOST_CALLS, MOST_SECONDS = 100, 60.0
# A network's check that computes for longer than the first waits for large calls to add up to so
# many samples. Its two would add 6% to a call with 32.
QUICK_NETWORK_SECONDS, MOST_SAMPLES = 0.005, 500


@dataclass(frozen=True)
class Subject:
    """Something that is probed.

    Attributes:
        name: What messages call it, and its key in the run folder.
        tolerance: By what share of their size its results may differ.
        count: How many of the made-up samples it gets.
        lenience: So many samples may get another result with no more than a warning.
        ours: Whether it cannot change while the run is open.
    """

    name: str
    run: Callable[[Batch], Any]
    tolerance: float = 5e-3
    count: int = COUNT
    lenience: int = 0
    ours: bool = False


class Pace:
    """Says when a check is due under an open monitor. Threads may share it.

    That is in a call that is large beside the check, unless it calls a service, and in any case
    now and then. A quick check runs in every call, except that of a `network`, whose settings show
    most changes. A slow network's is spread over several large calls.
    """

    def __init__(self, network: bool = False) -> None:
        self._network = network
        self._seconds, self._cpu_seconds, self._last = np.inf, np.inf, -np.inf
        self._settings: Any = None
        self._calls = self._samples = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has another clock, and other modules in its settings."""
        return type(self), (self._network,)

    def run(self, check: Callable[[], None], count: int | None, settings: Any = None) -> None:
        """Runs `check` if it is due for a call with `count` samples. None is always due.

        So is a check that has failed, or whose `settings` have changed.
        """
        self._calls += 1
        self._samples += count or 0
        if not (count is None or settings != self._settings or self._is_due(count)):
            return
        start, cpu, self._last = time.monotonic(), time.thread_time(), -np.inf
        check()
        self._last, self._settings = time.monotonic(), settings
        self._calls = self._samples = 0
        self._seconds = min(self._seconds, self._last - start)
        self._cpu_seconds = min(self._cpu_seconds, time.thread_time() - cpu)

    def _is_due(self, count: int) -> bool:
        waited, is_large = time.monotonic() - self._last, count >= LARGE_CALL
        if self._network:
            pays = self._cpu_seconds < QUICK_NETWORK_SECONDS or self._samples >= MOST_SAMPLES
            return (is_large and pays) or self._calls >= MOST_CALLS or waited > MOST_SECONDS
        is_cheap = is_large or self._cpu_seconds < ALWAYS_CPU_SECONDS
        return (is_cheap and self._seconds < LOCAL_SECONDS) or waited * TIME_SHARE >= self._seconds


class Probe:
    """A description of made-up samples, and a sketch of what each subject made of them."""

    def __init__(self, description: Any, results: Mapping[str, Any]) -> None:
        self._description = description
        self.results = {name: np.array(rows, float, ndmin=2) for name, rows in results.items()}
        self._paces = {name: Pace() for name in results}

    @classmethod
    def record(
        cls,
        subjects: Sequence[Subject],
        sample: Batch,
        labels: np.ndarray,
        names: Sequence[str],
        private: bool,
    ) -> Self:
        """Leaves out a subject that fails, or that does not repeat itself."""
        shown = {key: x for key, x in sample.originals.items() if key in RAW_KEYS}
        with suppress(Exception):  # Samples may be of any kind.
            description = _describe((sample.inputs, shown), labels, names, private)
            if results := _repeatable(subjects, description):
                return cls(description, results)
        return cls(None, {})

    def check(self, subjects: Sequence[Subject], where: object, count: int | None) -> None:
        """Refuses a changed subject. `count` is the number of samples to come; None on opening."""
        for subject in subjects if self._description else ():
            if self.covers(subject.name) and (count is None or not subject.ours):
                self._paces[subject.name].run(partial(self._compare, subject, where), count)

    def covers(self, name: str) -> bool:
        """Whether it has results for the subject `name`."""
        return name in self.results

    def tells_of(self, name: str) -> bool:
        """Whether the subject's results differ from sample to sample. Else most changes hide."""
        return self.covers(name) and bool(np.ptp(self.results[name], axis=0).any())

    def to_json(self) -> dict[str, Any]:
        results = {
            name: [[float(f"{x:.8g}") for x in row] for row in rows]
            for name, rows in self.results.items()
        }
        return {"description": self._description, "results": results}

    def agrees_with(self, other: "Probe", subjects: Sequence[Subject]) -> bool:
        """Whether both have recorded the same."""
        mine, theirs = self.results, other.results
        return set(mine) == set(theirs) and not any(
            _differing(mine[x.name], theirs[x.name], x.tolerance)
            for x in subjects
            if x.name in mine
        )

    def _compare(self, subject: Subject, where: object) -> None:
        stored, remedy = self.results[subject.name], "Pass that one, or build again with this one."
        try:
            found = _result(subject, self._description)
        except (Error, KeyError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"The {subject.name} fails on samples that the one {where} was built with could "
                f"take. {remedy} The error was: {error}"
            ) from error
        if changed := _differing(stored, found, subject.tolerance):
            said = (
                f"The {subject.name} gives other results than the one {where} was built with, for "
                f"{changed} of {len(stored)} samples. "
            )
            if changed > subject.lenience:
                raise ArgumentError(said + remedy)
            warn(said + "If it has changed, build again.")


def without_samples(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored probe, emptied if it may hold anything of a training sample. It then checks nothing.

    The names of its subjects stay, since they say how the run prepares its samples.
    """
    if not _may_hold_samples(stored["description"]):
        return stored
    return {"description": None, "results": {name: [] for name in stored["results"]}}


def _repeatable(subjects: Sequence[Subject], description: Any) -> dict[str, np.ndarray]:
    results = {}
    for subject in subjects:
        with suppress(Exception):  # The user's code may raise anything.
            first, second = (_result(subject, description) for _ in range(2))
            if not _differing(first, second, subject.tolerance / 10):
                results[subject.name] = first
    return results


def _result(subject: Subject, description: Any) -> np.ndarray:
    with made_up(description, subject.count) as (inputs, originals):
        batch = Batch(inputs, originals=originals).take(slice(subject.count))
        rows = np.nan_to_num(_numbers(subject.run(batch), len(batch)), posinf=0, neginf=0)
    if rows.shape[1] <= SKETCHED:
        return rows
    return rows @ np.random.RandomState(0).randn(rows.shape[1], SKETCHED)


def _differing(stored: np.ndarray, found: np.ndarray, tolerance: float) -> int:
    """The number of samples whose results differ."""
    if stored.shape != found.shape:
        return len(stored)
    return int((gaps(stored, found) > tolerance).sum())


def _numbers(result: Any, count: int) -> np.ndarray:
    """Any samples or vectors as (count, d) numbers, which differ if they do."""
    if isinstance(result, dict | tuple) or samples.is_frame(result):
        parts = result if isinstance(result, tuple) else [result[key] for key in result]
        return np.hstack([_numbers(part, count) for part in parts])
    if samples.is_sparse(result):
        return result.toarray().astype(float)
    if not isinstance(result, list):
        array = checks.as_array(result, "the result").reshape(count, -1)
        if array.dtype.kind in "biuf":
            return array.astype(float)
        result = array.tolist()
    return np.array([_summary(sample) for sample in result])


def _summary(sample: Any) -> np.ndarray:
    sample = sample["array"] if samples.is_sound(sample) else sample
    if not (hasattr(sample, "ndim") or samples.is_a(sample, "PIL.Image.Image")):
        return np.random.RandomState(zlib.crc32(repr(sample).encode())).randn(SKETCHED)
    values = checks.as_array(sample, "the result").ravel().astype(float)
    return values @ np.random.RandomState(0).randn(len(values), SKETCHED)


def _describe(values: Any, labels: np.ndarray, names: Sequence[str], private: bool) -> Any:
    """Describes `COUNT` samples like `values`, whose classes have these `names`.

    Each follows the samples of one of the `labels`, so that a model's answers differ. If
    `private`, not even common categories are used.
    """
    random = np.random.RandomState(0)
    followed = labels[random.randint(len(labels), size=COUNT)]
    groups = [np.flatnonzero(labels == label) for label in followed]
    return _Maker(groups, names, private, random).part(values) | {"common": COMMON}


def _may_hold_samples(form: Any) -> bool:
    """Whether a description is from release 2.0 or earlier, which copied words and whole rows."""
    if form is None or "common" in form:
        return False
    parts = (part for _, part in form.get("parts", ()))
    return "columns" in form or "values" in form or any(map(_may_hold_samples, parts))


class _Maker:
    def __init__(
        self, groups: list[np.ndarray], names: Sequence[str], private: bool, random: Any
    ) -> None:
        self._groups, self._private, self._random = groups, private, random
        self._names = re.findall(r"[^\W_]+", " ".join(names).lower())[: len(_OWN_WORDS)]

    def part(self, values: Any) -> Any:
        if isinstance(values, dict | tuple):
            named = values if isinstance(values, dict) else dict(enumerate(values))
            parts = [[key, self.part(value)] for key, value in named.items()]
            return {"kind": type(values).__name__, "parts": parts}
        if samples.is_frame(values):
            columns = [[name, str(x.dtype), self._column(x.tolist())] for name, x in values.items()]
            return {"kind": "frame", "columns": columns}
        return self._list(values) if isinstance(values, list) else self._array(values)

    def _list(self, values: list[Any]) -> Any:
        first, kind = values[0], samples.kind_of(values)
        if kind in ("image", "audio"):
            form = {"kind": kind}
            if isinstance(first, str | os.PathLike):
                form |= {"suffix": Path(first).suffix, "path": type(first).__name__}
            if kind == "audio":
                array, rate = media.sound(first).values()
                return form | {"shape": [min(len(array), LONGEST_SECONDS * rate)], "rate": rate}
            sides = [min(side, LONGEST_SIDE) for side in media.picture(first).size]
            return form | {"shape": sides, "mode": getattr(first, "mode", "RGB")}
        if isinstance(first, Mapping):
            keys = dict.fromkeys(key for row in values for key in row)
            parts = [[key, self._column([row.get(key) for row in values])] for key in keys]
            return {"kind": "records", "columns": parts}
        if isinstance(first, tuple):
            return {"kind": "rows", "columns": [self._column(x) for x in zip(*values, strict=True)]}
        if hasattr(first, "ndim") and first.ndim:
            return {"kind": "arrays", "of": self._array(first[None], alone=True)}
        return {"kind": "list", "values": self._column(values)}

    def _array(self, values: Any, alone: bool = False) -> Any:
        sparse = samples.is_sparse(values)
        if sparse and values.shape[1] <= MOST_COLUMNS:
            array = values.toarray()
        else:
            array = values.data if sparse else checks.as_array(values, "the inputs")
        kind = "sparse" if sparse else "tensor" if hasattr(values, "detach") else "array"
        form = {"kind": kind, "shape": [*values.shape[1:]], "dtype": array.dtype.name}
        if array.dtype.kind not in "biuf":
            form["dtype"] = "object"
        elif alone or len(values.shape) > 2 or np.prod(form["shape"]) > MOST_COLUMNS:
            finite = array[np.isfinite(array)].astype(float)
            mean, spread = (finite.mean(), 2 * finite.std()) if finite.size else (0, 1)
            low, high = max(mean - spread, finite.min(initial=0)), finite.max(initial=1)
            return form | {"range": [_rounded(low, 2), _rounded(min(mean + spread, high), 2)]}
        columns = array.reshape(len(array), -1).T.tolist()
        return form | {"columns": list(map(self._column, columns))}

    def _column(self, values: Sequence[Any]) -> list[Any]:
        plain = list(map(_plain, values))
        counts = Counter(plain)
        texts = any(isinstance(value, str) for value in counts)
        common = {x for x, times in counts.items() if times >= COMMON}
        # Whole sentences that repeat are no categories.
        withheld = texts and (self._private or any(str(x).count(" ") > 3 for x in common))
        if sum(counts[x] for x in common) >= len(plain) / 2 and not withheld:
            every = [x for x in plain if x in common]
            pools = ([plain[i] for i in rows if plain[i] in common] for rows in self._groups)
            return [self._pick(pool or every) for pool in pools]
        return self._texts() if texts else self._numbers(plain)

    def _numbers(self, values: list[Any]) -> list[Any]:
        column = np.ma.masked_invalid(np.array(values, float))
        if not column.count():
            return [None] * COUNT
        centres = [
            column[rows].mean() if column[rows].count() >= COMMON else column.mean()
            for rows in self._groups
        ]
        drawn = np.array(centres) + self._random.randn(COUNT) * column.std()
        drawn = abs(drawn) if column.min() >= 0 else drawn
        if (column % 1 == 0).all():
            # They may be indices. To clip them would give away the least and the greatest.
            within = (column.min() <= drawn) & (drawn <= column.max())
            return np.rint(np.where(within, drawn, centres)).astype(np.int64).tolist()
        return list(map(_rounded, drawn))

    def _texts(self) -> list[str]:
        """Between them, they have every word once."""
        words = self._random.permutation([*_OWN_WORDS, *self._names])
        return [" ".join(part) for part in np.array_split(words, COUNT)]

    def _pick(self, values: Sequence[Any]) -> Any:
        return values[self._random.randint(len(values))]


def _plain(value: Any) -> str | float | None:
    """What JSON can hold of a value."""
    value = value.item() if isinstance(value, np.generic) else value
    finite = isinstance(value, float) and np.isfinite(value)
    return value if finite or isinstance(value, str | int) else None


def _rounded(value: float, digits: int = 5) -> float:
    """Toward zero, so that a bound stays within the data's range."""
    return float(Context(digits, ROUND_DOWN).create_decimal(str(float(value))))


@contextmanager
def made_up(description: Any, wanted: int) -> Iterator[Any]:
    """At least `wanted` samples of a description. Files among them last as long as the block."""
    with ExitStack() as stack:

        def paths() -> Iterator[Path]:
            folder = Path(stack.enter_context(TemporaryDirectory()))
            yield from (folder / str(number) for number in count())

        names = paths()
        # The stream of this older generator is the same in every version of NumPy.
        yield _made(description, wanted, np.random.RandomState(0), names)


def _made(form: Any, wanted: int, random: Any, names: Iterator[Path]) -> Any:
    kind = form["kind"]
    if kind in ("dict", "tuple"):
        parts = {key: _made(part, wanted, random, names) for key, part in form["parts"]}
        return parts if kind == "dict" else tuple(parts.values())
    if kind == "frame":
        pandas = import_module("pandas")
        return pandas.DataFrame({x: pandas.Series(y).astype(to) for x, to, y in form["columns"]})
    if kind == "records":
        columns = form["columns"]
        return [{k: x[i] for k, x in columns if x[i] is not None} for i in range(COUNT)]
    if kind in ("list", "rows"):
        return list(form["values"] if kind == "list" else zip(*form["columns"], strict=True))
    if kind in ("image", "audio"):
        make = _image if kind == "image" else _sound
        return [make(form, random, names) for _ in range(wanted)]
    if kind == "arrays":
        return list(_array(form["of"], wanted, random))
    return _array(form, wanted, random)


def _array(form: Any, wanted: int, random: Any) -> Any:
    shape = wanted, *form["shape"]
    if "columns" in form:
        array = np.array(form["columns"], object if form["dtype"] == "object" else float).T[:wanted]
    elif form["kind"] == "sparse":
        places = np.arange(wanted).repeat(ENTRIES), random.randint(shape[1], size=wanted * ENTRIES)
        values = random.uniform(*form["range"], wanted * ENTRIES).astype(form["dtype"])
        return import_module("scipy.sparse").csr_matrix((values, places), shape)
    else:
        # Each sample has a level of its own, since a model averages plain noise away.
        levels = random.rand(wanted).reshape(-1, *[1] * len(form["shape"]))
        array = np.interp((random.rand(*shape) + levels) / 2, [0, 1], form["range"])
    array = array.reshape(shape).astype(form["dtype"], order="C")
    if form["kind"] == "sparse":
        return import_module("scipy.sparse").csr_matrix(array)
    return require("torch", "torch").from_numpy(array) if form["kind"] == "tensor" else array


def _image(form: Any, random: Any, names: Iterator[Path]) -> Any:
    coarse = (random.rand(4, 4, 3) + random.rand(3)) * 127
    image = Image.fromarray(coarse.astype(np.uint8)).resize(form["shape"], Image.Resampling.NEAREST)
    image = image.convert(form["mode"] if form["mode"] in ("L", "RGBA") else "RGB")
    if "suffix" not in form:
        return image
    # PNG, whatever the suffix: a lossy format would differ between versions of its library.
    image.save(path := _named(form, next(names)), "PNG")
    return path


def _sound(form: Any, random: Any, names: Iterator[Path]) -> Any:
    times = np.arange(form["shape"][0]) / form["rate"]
    tones = np.sin(2 * np.pi * random.uniform(100, 2_000, (3, 1)) * times).sum(axis=0)
    array = (0.2 * tones + 0.02 * random.randn(len(times))).astype(np.float32)
    if "suffix" not in form:
        return {"array": array, "sampling_rate": form["rate"]}
    kind = "FLAC" if form["suffix"].lower() == ".flac" else "WAV"
    require("soundfile", "audio").write(
        path := _named(form, next(names)), array, form["rate"], format=kind
    )
    return path


def _named(form: Any, name: Path) -> Any:
    path = name.with_suffix(form["suffix"])
    return str(path) if form["path"] == "str" else path
