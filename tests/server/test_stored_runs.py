"""The runs of release 2.0 have every kind of model, and tell the least about their inputs."""

import numpy as np
import pytest
import soundfile

import layerknn as lk
from layerknn.server.assessor import Assessor
from layerknn.server.background import Pulse
from tests import stored_release_2 as stored
from tests import test_stored_release_2 as plain
from tests import test_stored_release_2_networks as networks
from tests.server.test_inputs import coded, png


def every_field(row):
    """A run takes the fields that it needs."""
    frame, pixels, waves = stored.samples()
    fields = frame.loc[[row]].drop(columns="label").to_dict("records")[0]
    sound = coded(lambda file: soundfile.write(file, waves[row], stored.RATE, format="WAV"))
    numbers = [fields[name] for name in stored.NUMBERS]
    return fields | {"image": png(pixels[row]), "audio": sound, "x": numbers}


@pytest.mark.filterwarnings("ignore::layerknn.core.errors.Notice")
@pytest.mark.parametrize("case", [*plain.CASES, *networks.CASES], ids=lambda case: case.name)
def test_it_serves_the_answers_that_release_2_gave(case, tmp_path):
    run, way = case.unpacked(tmp_path), case.way
    if isinstance(way, stored.Python):
        monitor = way.open(run)
    else:
        options = way.again(stored.Inputs(tmp_path))
        given = {x[2:]: y for x, y in zip(options[::2], options[1::2], strict=True)}
        monitor = lk.Monitor.open(run, **given)
    rows, expected = list(stored.PARTS["test"]), case.expected["answers"]
    if way.form == "image_folders":
        rows.sort(key=stored.samples()[0]["label"].__getitem__)
    inputs = [
        every_field(x) | ({"age": None} if way.form == "soils" and not x % 11 else {}) for x in rows
    ]
    assessor = Assessor(monitor, {}, Pulse())
    results = assessor([assessor.read(one, at) for at, one in enumerate(inputs)])
    own = np.equal(expected["answer"], expected["prediction"])
    doubts = np.array([x.get("answer_error_probability", x) for x in results])
    assert own.sum() > 8
    assert doubts[own] == pytest.approx(np.array(expected["error_probability"])[own], abs=2e-3)
