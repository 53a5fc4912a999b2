import errno
import json
import os
import subprocess
import sys
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layerknn as lk
from layerknn.detector import file

DATA = Path(__file__).parents[1] / "data"
# As the second release computed them. Journals know their detectors by these.
DIGESTS = json.loads(Path(__file__).with_name("digests.json").read_text())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("stored") / "detector.json"


@pytest.fixture(scope="module", params=["evidence", "paper"])
def saved(request, simulate, path):
    """The bytes of a detector's file, some inputs, and the detector's answers for them."""
    detector = lk.Detector.fit(*simulate(200, seed=1), method=request.param)
    detector = detector.calibrate(*simulate(300, seed=2), max_risk=0.1, coverage=0.9)
    detector.save(path)
    inputs = simulate(20)[:2]
    return path.read_bytes(), inputs, detector.assess(*inputs).to_frame()


def test_a_loaded_detector_answers_and_saves_exactly_as_before(saved, path):
    content, inputs, expected = saved
    path.write_bytes(content)
    detector = lk.Detector.load(str(path))
    pd.testing.assert_frame_equal(detector.assess(*inputs).to_frame(), expected, check_exact=True)
    detector.save(path)
    assert path.read_bytes() == content


def test_an_editors_formatting_does_no_harm(saved, path):
    content, inputs, expected = saved
    text = json.dumps(json.loads(content), indent=2, sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert lk.Detector.load(path).assess(*inputs).to_frame().equals(expected)


@given(data=st.data())
def test_damaged_bytes_are_refused_or_change_nothing(saved, path, data):
    content, inputs, expected = saved
    start = data.draw(st.integers(0, len(content)))
    rest = data.draw(st.sampled_from([b"", content[start + 1 :], content[start + 40 :]]))
    middle = data.draw(st.binary(max_size=2) | st.sampled_from([b"7", b"-"]))
    path.write_bytes(content[:start] + middle + rest)
    try:
        detector = lk.Detector.load(path)
    except lk.Error as error:
        assert str(path) in str(error)
    else:
        assert detector.assess(*inputs).to_frame().equals(expected)


def places(value, above=()):
    """The path to every entry of a JSON object, and to the first item of every list."""
    keys = value if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    for key in keys:
        yield (*above, key)
        yield from places(value[key], (*above, key))


def changed(content, place, value):
    """A file with another value at `place`, or none if that is `...`, and a checksum to match."""
    document = json.loads(content)
    header = {key: document.pop(key) for key in HEADER}
    parent = reduce(getitem, place[:-1], document)
    if value is ...:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return json.dumps(header | document | {"sha256": file.checksum(document)})


HEADER = ("format", "version", "sha256")
ODD_VALUES = [None, True, -1, 0, 0.5, 1e308, 10**400, np.nan, "", "x", [], [1], [[1], 2], {}]


@pytest.mark.slow
@settings(max_examples=200)
@given(data=st.data())
@pytest.mark.filterwarnings("ignore:The (repository|search mode)")
def test_wrong_values_under_a_right_checksum_are_refused_or_usable(saved, path, data):
    content, inputs, _ = saved
    entries = [x for x in places(json.loads(content)) if x[0] not in HEADER]
    place, value = (data.draw(st.sampled_from(x)) for x in (entries, [..., *ODD_VALUES]))
    path.write_text(changed(content, place, value))
    try:
        result = lk.Detector.load(path).assess(*inputs)
    except lk.Error:
        return
    assert ((result.error_probability >= 0) & (result.error_probability <= 1)).all()
    assert np.isfinite(result.ood_score).all()


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("k",), "5", r"Expected `int`, got `str` - at `\$.k`"),
        (("asked", "max_risk"), ..., "asked.max_risk` is missing"),
        (("asked", "class_risk"), [[[7], 0.1]], "7 is not one of the model's classes"),
        (("budget",), None, "budget is not the one asked for"),
        (("budget", "class_thresholds"), [], "thresholds are not those of its budgets"),
        (("coverage", "threshold"), 0.5, "coverage is not the one asked for"),
        (("coverage", "absent"), [3], "unknown class"),
        (("model", "biases"), [0, 0], r"model.biases` has the shape \(2,\), not \(4,\)"),
        (("model", "sources", "tarot"), {}, "sources.tarot` is unknown"),
        (("model", "sources", "Gaussians", "layers"), 2, "Gaussians.layers` is not 3"),
        (("model", "caution", "skills"), [0, 0, 0], "a layer that counts"),
        (("ood", "offsets", 0), np.nan, "ood.offsets` has a number out of range"),
        (("forecasts", "model", "doubts", 0), 1, "doubts` is out of order"),
        (("forecasts", "model"), ..., "a forecast is missing"),
        (("fitted_on", "layer"), 3, "unknown layer"),
    ],
)
def test_a_wrong_value_is_named(path, place, value, message):
    path.write_text(changed((DATA / "run-v2/run/detector.json").read_text(), place, value))
    with pytest.raises(lk.Error, match=f"is damaged.*{message}.*Restore it or fit again"):
        lk.Detector.load(path)


@pytest.mark.parametrize("name", DIGESTS)
def test_a_stored_detector_keeps_its_digest_also_when_it_is_saved_again(path, name):
    archive, zipped, member = name.partition(".zip/")
    stored = zipfile.Path(DATA / f"{archive}.zip", member) if zipped else DATA / name
    path.write_bytes(stored.read_bytes())
    detector = lk.Detector.load(path)
    detector.save(path)
    assert detector._digest == lk.Detector.load(path)._digest == DIGESTS[name]


def test_describing_a_stored_detector_loads_no_large_library():
    script = (
        "import sys, layerknn as lk\n"
        "for path in sys.argv[1:]: assert lk.Detector.load(path).summary()\n"
        "print(*sys.modules)"
    )
    paths = [DATA / run / "run" / "detector.json" for run in ("run-v1", "run-v2")]
    loaded = subprocess.check_output([sys.executable, "-c", script, *paths], text=True).split()
    # SciPy's top level is an empty shell, which loads each of its parts on first use.
    large = {"scipy.special", "scipy.linalg", "scipy.sparse", "sklearn", "pandas", "numba"}
    assert "layerknn.detector.file" in loaded
    assert not large.intersection(loaded)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "layerknn detector", "version": 4}', "format 4.* Upgrade layerknn"),
        ('{"format": "layerknn detector", "version": "2"}', "its version is unknown"),
        ('{"version": 1}', "not a detector"),
        ("[]", "not a detector"),
        ("[" * 100_000, "not a detector"),
    ],
    ids=["newer", "quoted", "other", "list", "deep"],
)
def test_other_files_are_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(lk.Error, match=message):
        lk.Detector.load(path)


def test_missing_paths_are_named(fitted, tmp_path):
    with pytest.raises(lk.Error, match=r"Cannot read the detector .*absent"):
        lk.Detector.load(tmp_path / "absent")
    with pytest.raises(lk.Error, match=r"Cannot write .*absent"):
        fitted.save(tmp_path / "absent" / "detector.json")


@pytest.mark.parametrize("step", [(Path, "write_text"), (os, "fsync"), (Path, "replace")])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(
    fitted, calibrated, tmp_path, monkeypatch, step
):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    target = tmp_path / "detector.json"
    fitted.save(target)
    before = target.read_bytes()
    monkeypatch.setattr(*step, fail)
    with pytest.raises(lk.Error, match="No space left"):
        calibrated.save(target)
    assert target.read_bytes() == before
    assert list(tmp_path.iterdir()) == [target]
