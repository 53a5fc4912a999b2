"""The held-out data becomes rows, and `learn` serves every kind of monitor."""

import numpy as np
import pytest

import layerknn as lk
from benchmarks.loop.world import NAMES, Inputs, model
from layerknn.data import previews
from tests.learning.conftest import answered, built, risk, work
from tests.learning.test_records import built as built_on_texts
from tests.learning.test_records import fitted as fitted_on_texts
from tests.learning.test_records import named, readable, reviewed, texts


@pytest.mark.parametrize("ids", ["integers", "texts"])
def test_held_out_data_becomes_rows_with_previews_and_undo_takes_them_back(tmp_path, random, ids):
    batch, labels = texts(random, 300, "train")
    data = (named(batch) if ids == "texts" else {"text": batch}) | {"label": labels}
    monitor = fitted_on_texts(built_on_texts(tmp_path / "run", data=data))
    held, truth = texts(np.random.default_rng(5), 600, "held")
    before, answers = monitor.detector._digest, reviewed(monitor, random, spot_check=0.1)
    repository = monitor.learn().repository
    shown = [previews.read(x) for x in repository._previews(repository.ids[300:])]
    expected = zip([*held, *answers["text"]], [*truth, *answers["label"]], strict=True)
    assert sorted(zip(shown, repository.labels[300:], strict=True)) == sorted(expected)
    assert monitor.undo_learn().last_removal.rows == len(shown)
    assert (len(monitor.repository), monitor.detector._digest) == (300, before)
    assert monitor.learn().repository.ids.tolist() == repository.ids.tolist()


def test_erasing_an_input_that_was_also_held_out_takes_that_row_and_its_text(tmp_path):
    monitor = fitted_on_texts(built_on_texts(tmp_path / "run"))
    held, truth = texts(np.random.default_rng(5), 600, "held")
    records = monitor.assess(named(held[:2]), record=True, spot_check=1).records
    monitor.review(records, truth[:2]).learn()
    words = [text.split()[-1].encode() for text in held[:2]]
    assert monitor.erase(["ticket-0."]).last_removal.rows == 2
    assert readable(words, tmp_path) == words[1:]
    monitor.review(records[1:], [lk.UNKNOWN]).learn()
    assert (monitor.last_learn.held_out, len(monitor.repository)) == (0, 300 + 599 + 1)


def test_a_held_out_row_that_is_removed_leaves_the_disk_and_stays_away(tmp_path, random):
    monitor = fitted_on_texts(built_on_texts(tmp_path / "run"))
    reviewed(monitor, random, spot_check=0.1)
    repository = monitor.learn().repository
    gone = repository.ids[300:301]
    word = previews.read(repository._previews(gone)[0]).split()[-1].encode()
    assert b"held" in word
    repository.remove(gone)
    assert readable([word], tmp_path) == []
    assert gone[0] not in monitor.learn().repository.ids


def test_the_same_held_out_data_serves_again_without_finding_itself(monitor, random, tmp_path):
    held = built(tmp_path / "other")[1]
    data = held.points, held.labels
    work(monitor, Inputs.drawn(random, 200), 0.1)
    rows = len(monitor.learn().repository)
    with pytest.raises(lk.Error, match=r"in the repository|used to fit"):
        monitor.calibrate(data, max_risk=0.1)
    with pytest.raises(lk.Error, match="used to fit"):
        monitor.evaluate(data)
    with pytest.warns(UserWarning, match="used to fit"):
        assert monitor.report(data, tmp_path / "report.html").stat().st_size
    monitor.fit(data, k=10, max_risk=0.05)
    assert not monitor.detector._policy.estimated
    errors, accepted = risk(monitor, Inputs.drawn(random, 1_500))
    assert errors < 0.05 < 0.4 < accepted
    work(monitor, Inputs.drawn(random, 50), 0.5)
    lesson = monitor.learn().last_learn
    assert (lesson.held_out, len(monitor.repository)) == (0, rows + lesson.stored)


def with_fifth_class(random, count):
    inputs = Inputs.drawn(random, count, "new class")
    inputs.points[inputs.labels == lk.UNKNOWN, -2] += 2
    return Inputs(inputs.points, np.where(inputs.labels == lk.UNKNOWN, 4, inputs.labels))


@pytest.mark.parametrize("answer", ["corrected", "model", None])
def test_an_added_class_is_answered_unless_the_model_is_vouched_for(tmp_path, random, answer):
    monitor, held = built(tmp_path / "run", model if answer else None)
    monitor.fit((held.points, held.labels), k=10, max_risk=0.1, answer=answer or "corrected")
    work(monitor, Inputs.drawn(random, 100), 0.1)
    monitor.add_classes(["eel"])
    for _ in range(2):
        work(monitor, with_fifth_class(random, 350), "auto")
        monitor.learn()
    result = monitor.assess((later := with_fifth_class(random, 600)).points)
    new = later.labels == 4
    assert (result.answer != later.labels)[result.accepted].mean() < 0.1
    assert result.accepted[~new].mean() > 0.5
    if answer == "model":
        assert result.accepted[new].mean() < 0.1
    else:
        assert (result.accepted & (result.answer == 4))[new].mean() > 0.4


@pytest.mark.parametrize("classifier", [model, None])
def test_one_learn_teaches_a_new_class_by_its_rows(tmp_path, random, classifier):
    monitor, held = built(tmp_path / "run", classifier)
    monitor.fit((held.points, held.labels), k=10, max_risk=0.1, answer="corrected")
    work(monitor.add_classes(["eel"]), with_fifth_class(random, 350), "auto")
    result = monitor.learn().assess((later := with_fifth_class(random, 1_000)).points)
    new, called = later.labels == 4, result.answer == 4
    assert called[new].mean() > 0.8
    assert new[called].mean() > 0.9


def test_answers_from_before_a_merge_teach_the_merged_classes(monitor, random):
    work(monitor, Inputs.drawn(random, 400), 0.5)
    lesson = monitor.rename_classes({"ant": "cat"}).learn().last_learn
    assert lesson.fitted_on == lesson.stored + 700
    later, names = Inputs.drawn(random, 800), monitor.repository.class_names
    places = np.array([names.index("cat" if x == "ant" else x) for x in NAMES])
    result = monitor.assess(later.points)
    wrong = result.answer != places[later.labels]
    assert abs(result.answer_error_probability.mean() - wrong.mean()) < 0.03
    assert result.accepted.mean() > 0.8


@pytest.mark.parametrize("kind", ["paper", "from_labelled"])
def test_other_kinds_of_detector_learn_and_keep_their_budget(tmp_path, random, kind):
    monitor, held = built(tmp_path / "run")
    data = held.points, held.labels
    if kind == "paper":
        monitor.fit(data, k=10, max_risk=0.06, method="paper")
    else:
        monitor = lk.Monitor.from_labelled(model, data, tmp_path / "labelled", k=10, max_risk=0.06)
    for _ in range(2):
        work(monitor, Inputs.drawn(random, 300), 0.1)
        assert monitor.learn().last_learn.fitted_on > 700
    errors, accepted = risk(monitor, Inputs.drawn(random, 1_500))
    assert errors < 0.06 < 0.6 < accepted


def test_each_segment_keeps_its_budget_after_learn(tmp_path, random):
    def mixed(count):
        """The south's inputs are noisier."""
        inputs, names = Inputs.drawn(random, count), np.resize(["north", "south"], count)
        inputs.points[1::2] += random.normal(size=inputs.points[1::2].shape)
        return inputs, names

    monitor, (held, names) = built(tmp_path / "run")[0], mixed(1_600)
    monitor.fit((held.points, held.labels), k=10, max_risk=0.1, segment=names)
    for _ in range(2):
        inputs, names = mixed(400)
        records = monitor.assess(inputs.points, record=True, segment=names).records
        answered(monitor, records, inputs.labels).learn()
    later, names = mixed(2_000)
    result = monitor.assess(later.points, segment=names)
    for name, least in (("north", 0.65), ("south", 0.3)):
        assert result.accepted[names == name].mean() > least
        assert (result.answer != later.labels)[result.accepted & (names == name)].mean() < 0.11
