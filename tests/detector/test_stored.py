import errno
import json
import os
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


ODD_VALUES = [None, True, -1, 0, 0.5, 1e308, 10**400, np.nan, "", "x", [], [1], [[1], 2], {}]


@settings(max_examples=200)
@given(data=st.data())
@pytest.mark.filterwarnings("ignore:The (repository|search mode)")
def test_wrong_values_under_a_right_checksum_are_refused_or_usable(saved, path, data):
    content, inputs, _ = saved
    document = json.loads(content)
    header = {key: document.pop(key) for key in ("format", "version", "sha256")}
    *parents, key = data.draw(st.sampled_from(list(places(document))))
    parent = reduce(getitem, parents, document)
    parent[key] = data.draw(st.sampled_from([..., *ODD_VALUES]))
    if parent[key] is ...:
        del parent[key]
    path.write_text(json.dumps(header | document | {"sha256": file.checksum(document)}))
    try:
        result = lk.Detector.load(path).assess(*inputs)
    except lk.Error:
        return
    assert ((result.error_probability >= 0) & (result.error_probability <= 1)).all()
    assert np.isfinite(result.ood_score).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "layerknn detector", "version": 3}', "format 3.* Upgrade layerknn"),
        ('{"version": 1}', "not a detector"),
        ("[]", "not a detector"),
        ("[" * 100_000, "not a detector"),
    ],
    ids=["newer", "other", "list", "deep"],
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
