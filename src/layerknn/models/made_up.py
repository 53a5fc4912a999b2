"""Made-up samples like the training data, on which a run tries its model again later.

They are described in plain values, and these outlive the removal of any row. So they hold nothing
of one sample: numbers are drawn from each column's spread, categories are among the common ones,
texts consist of our own words and the classes' names, and images and sounds are noise.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from importlib import import_module
from itertools import count
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from layerknn.core import checks, samples
from layerknn.core.errors import require
from layerknn.data import media

COUNT, NOISE_SAMPLES = 16, 2
MOST_VALUES = 2**27
KINDS = ("text", "text_pair", "image", "audio")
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


def describe(values: Any, labels: np.ndarray, names: Sequence[str], private: bool) -> Any:
    """Describes `COUNT` samples like `values`, whose classes have these `names`.

    Each follows the samples of one of the `labels`, so that a model's answers differ. If
    `private`, not even common categories are used.
    """
    random = np.random.RandomState(0)
    followed = labels[random.randint(len(labels), size=COUNT)]
    groups = [np.flatnonzero(labels == label) for label in followed]
    return _Maker(groups, names, private, random).part(values) | {"common": COMMON}


def may_hold_samples(form: Any) -> bool:
    """Whether a description is from release 2.0 or earlier, which copied words and whole rows."""
    if form is None or "common" in form:
        return False
    parts = (part for _, part in form.get("parts", ()))
    return "columns" in form or "values" in form or any(map(may_hold_samples, parts))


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
def made(description: Any, wanted: int) -> Iterator[Any]:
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


@dataclass(frozen=True)
class Noise:
    """One input of a network: seeded uniform noise from `low` to `high`, with none of the data.

    Attributes:
        whole: Whether it consists of whole numbers.
        last: The token that ends every sequence, if there is one.
    """

    name: str | int | None
    shape: tuple[int, ...]
    dtype: str
    low: float
    high: float
    whole: bool
    last: int | None = None

    @property
    def is_sound(self) -> bool:
        """Whether it can be drawn, as a stored one must be."""
        return (
            min(self.shape, default=0) >= 0
            and prod(self.shape) <= MOST_VALUES
            and np.dtype(self.dtype).kind in "biuf"
            and bool(np.isfinite([self.low, self.high, self.last or 0]).all())
        )

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        values = random.uniform(self.low, self.high + self.whole, (NOISE_SAMPLES, *self.shape))
        values = np.floor(values).clip(max=self.high) if self.whole else values
        if self.last is not None:
            values[:, -1] = self.last
        return values.astype(self.dtype)


def noise_like(name: Any, array: np.ndarray, mask: Any, length: int, constant: bool) -> Noise:
    """Noise like a batch's `array`, whose sequences under `mask` get this `length`.

    The range lies within the data's, because an index beyond it can disable a GPU.
    """
    shape, last = list(array.shape[1:]), None
    values = np.nan_to_num(array[:64].astype(np.float32), posinf=0, neginf=0)
    whole_columns = (values == values.round()).reshape(-1, (shape or [1])[-1]).all(0)
    whole = bool(whole_columns.all())
    is_sequence = mask is not None and mask.shape[1] in shape
    if is_sequence:
        shape[shape.index(mask.shape[1])] = length
    if is_sequence and array.shape == mask.shape and whole:
        real = array[mask]
        low, high = _toward_zero(real.min()), _toward_zero(real.max())
        # Special tokens tend to have the lowest numbers.
        low = max(low, high // 2) if high > 1 else low
        ends = array[np.arange(len(array)), mask.shape[1] - 1 - mask[:, ::-1].argmax(1)]
        if len(np.unique(array, axis=0)) > 1 and (ends == ends[0]).all():
            last = int(ends[0])
    elif mask is not None and array.ndim == 1 and np.array_equal(array, mask.sum(1)):
        low = high = length
    elif array.dtype != np.uint8 and (whole or (array.ndim == 2 and whole_columns.any())):
        # Each column may number categories of its own.
        low = float(values.min() >= 1)
        high = max(_toward_zero(values.reshape(-1, len(whole_columns)).max(0).min()), 1)
    else:
        low, high = map(_toward_zero, np.percentile(values, [2, 98]))
        low, high = (low, high) if low < high else (min(low, 0), max(high, 1))
    low = high if constant else low
    return Noise(name, tuple(shape), array.dtype.name, float(low), float(high), whole, last)


def _toward_zero(value: Any) -> float:
    """The next power of two, so that no more than a magnitude is kept."""
    return (
        float(np.sign(float(value)) * 2.0 ** np.floor(np.log2(abs(float(value))))) if value else 0
    )
