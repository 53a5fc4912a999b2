from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import layerknn as lk
from layerknn.core.observation import Observation
from layerknn.detector.detector import fit_and_calibrate, fitting_size
from layerknn.detector.guarantees import Guarantees

pytestmark = pytest.mark.filterwarnings("error")
V1 = Path(__file__).parents[1] / "data" / "run-v1"
MEANS = np.random.default_rng(0).normal(size=(3, 12)) * 0.75
NAMES = ["ham", "spam", "fraud"]
RARE = (0.6, 0.399, 0.001)


@pytest.fixture(scope="module")
def draw(tmp_path_factory):
    """Searched inputs of a model that takes all classes to be equally common."""

    def inputs(count, seed, priors):
        random = np.random.default_rng(seed)
        labels = random.choice(3, count, p=priors)
        return (MEANS[labels] + random.normal(size=(count, 12))).astype(np.float32), labels

    repository = lk.Repository.create(tmp_path_factory.mktemp("run"), "cosine", class_names=NAMES)
    x, labels = inputs(1_000, 0, (0.5, 0.498, 0.002))
    repository.add({"x": x}, np.append(labels[1:], 2) if 2 not in labels else labels)

    def searched(count, seed, priors=RARE, change=lambda x: x):
        x, labels = inputs(count, seed, priors)
        x = change(x)
        return repository.search({"x": x}), x @ MEANS.T - (MEANS**2).sum(1) / 2, labels

    return searched


@pytest.fixture(scope="module")
def detector(draw):
    return lk.Detector.fit(*draw(2_000, 1))


def test_a_likely_error_is_never_accepted_even_where_the_budget_has_room(detector, draw):
    table, logits, _ = draw(4_000, 3)
    result = detector.calibrate(*draw(2_000, 2), max_risk=0.3).assess(table, logits)
    assert (result.error_probability > 0.9).sum() > 50
    assert result.error_probability[result.accepted].max() <= 0.5
    assert result.accepted[result.error_probability < 0.5].mean() > 0.98


def test_an_input_far_from_all_training_data_is_never_accepted(fitted, simulate):
    table, logits, _ = simulate(100)
    far = replace(table, distances=30 * table.distances)
    detector = fitted.calibrate(*simulate(500, seed=2), max_risk=0.3)
    assert detector.assess(table, logits).accepted.mean() > 0.9
    assert not detector.assess(far, logits).accepted.any()


def test_no_set_is_empty_and_a_class_with_too_few_samples_is_in_all(detector, draw):
    held, (table, logits, labels) = draw(2_000, 2), draw(2_000, 3)
    assert detector.calibrate(*held, coverage=0.8).assess(table, logits).prediction_set.any(1).all()
    more = 66 - (held[2] == 2).sum()
    with pytest.warns(UserWarning, match=f'in every set: class "fraud" needs {more} more'):
        by_class = detector.calibrate(*held, coverage=0.95, coverage_by_class=True)
    sets = by_class.assess(table, logits).prediction_set
    assert sets[:, 2].all()
    assert sets[:, :2].sum(axis=1).mean() < 1.3
    assert min(sets[labels == index, index].mean() for index in (0, 1)) > 0.94


def test_held_out_data_that_lacks_a_class_gets_a_warning_and_keeps_its_coverage(detector, draw):
    with pytest.warns(UserWarning, match='None of these 300 samples is of class "spam"'):
        lk.Detector.fit(*draw(300, 1, (0.9, 0, 0.1)))
    with pytest.warns(UserWarning, match='class "spam".* in every prediction set'):
        ready = detector.calibrate(*draw(500, 2, (0.9, 0, 0.1)), coverage=0.9)
    assert ready.assess(*draw(50, 3)[:2]).prediction_set[:, 1].all()
    with pytest.raises(lk.Error, match=r'class "spam".* A budget would not hold'):
        detector.calibrate(*draw(500, 2, (0.9, 0, 0.1)), max_risk=0.1)


def test_a_class_budget_that_lacks_samples_says_how_many_and_leaves_the_rest(detector, draw):
    held, new = draw(2_000, 2), draw(1_000, 3, (0.4, 0.4, 0.2))[:2]
    with pytest.warns(UserWarning, match=r'class_risk of 0.1 for class "fraud".* \d+ more such'):
        result = detector.calibrate(*held, 0.05, class_risk={"fraud": 0.1}).assess(*new)
    assert not result.accepted[result.answer == 2].any()
    assert result.accepted[result.answer != 2].mean() > 0.7
    more = 45 - (held[2] == 2).sum()
    with pytest.warns(UserWarning, match=f"only answers of that class .* needs {more} more"):
        ready = detector.calibrate(*held, class_miss={2: 0.05})
    result = ready.assess(*new)
    assert (result.answer[result.accepted] == 2).all()
    assert ready._policy.missing > 10_000


def test_corrected_answers_are_what_the_budget_is_proved_for(detector, draw):
    held, (table, logits, labels) = draw(2_000, 2), draw(4_000, 3)
    plain = detector.calibrate(*held, max_risk=0.05).assess(table, logits)
    result = detector.calibrate(*held, max_risk=0.05, answer="corrected").assess(table, logits)
    assert (plain.answer == plain.prediction).all()
    assert (result.answer == result.probabilities.argmax(1)).all()
    assert (result.error_probability == plain.error_probability).all()
    assert result.answer_error_probability == pytest.approx(1 - result.probabilities.max(1))
    assert result.accepted.mean() > plain.accepted.mean() + 0.02
    assert (result.answer != labels)[result.accepted].mean() < 0.05


def test_labels_may_be_the_repositorys_class_names(detector, draw):
    table, logits, labels = draw(300, 2)
    names, labels[0] = [lk.UNKNOWN, *(NAMES[x] for x in labels[1:])], lk.UNKNOWN
    by_index, by_name = (detector.calibrate(table, logits, x, 0.1) for x in (labels, names))
    assert by_name._digest == by_index._digest
    with pytest.raises(lk.Error, match=r'"hem" is not one of the model.* "ham"'):
        lk.Detector.fit(table, logits, ["hem", *names[1:]])


def test_any_answer_to_an_unknown_input_is_an_error(fitted, simulate):
    table, logits, labels = simulate(1_000, seed=2)
    labels[::10] = lk.UNKNOWN
    with pytest.warns(UserWarning, match="nothing is accepted"):
        fitted.calibrate(table, logits, labels, max_risk=0.05, answer="corrected")
    fitted.calibrate(table, logits, labels, max_risk=0.15)


def test_guarantees_are_remembered_amended_and_saved(fitted, simulate, tmp_path):
    held, new = simulate(3_000, seed=2), simulate(200)[:2]
    first = fitted.calibrate(*held, 0.05, 0.8, answer="corrected", class_miss={(0, 1): 0.05})
    second = first.calibrate(*held, class_risk={3: 0.02}, coverage=0.99, coverage_by_class=True)
    second.save(tmp_path / "detector.json")
    loaded = lk.Detector.load(tmp_path / "detector.json")
    assert loaded.assess(*new).to_frame().equals(second.assess(*new).to_frame())
    assert loaded._digest == second._digest != first._digest
    assert loaded._policy.asked.arguments() == {
        **{"max_risk": 0.05, "answer": "corrected", "coverage": 0.99, "coverage_by_class": True},
        **{"class_risk": {3: 0.02}, "class_miss": {(0, 1): 0.05}, "confidence_level": 0.8},
    }
    assert not first.calibrate(*held, class_miss={})._policy.asked.class_miss


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"max_risk": 0.1},
        {"coverage": 0.9},
        {"class_risk": {3: 0.1}},
        {"confidence_level": 0.8},
    ],
)
def test_calibrating_again_keeps_what_is_left_out_and_proves_all_on_the_new_data(
    fitted, simulate, change
):
    first = {"max_risk": 0.05, "confidence_level": 0.99, "coverage": 0.95}
    old, new = simulate(1_000, seed=2), simulate(1_500, seed=3)
    again = fitted.calibrate(*old, **first).calibrate(*new, **change)
    assert again._policy.asked.arguments() == first | change
    assert again._digest == fitted.calibrate(*new, **first | change)._digest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_risk": {"frod": 0.1}}, '"frod" is not one of the model.* "fraud"'),
        ({"class_miss": {3: 0.1}}, 'class_miss: 3 is not one of the model.* "ham"'),
        ({"class_miss": {(): 0.1}}, "is not one of the model"),
        ({"class_miss": {2: 0.1, "fraud": 0.2}}, 'class "fraud" twice'),
        ({"class_risk": {"spam": 5}}, 'class_risk of class "spam" must be between 0 and 1'),
        ({"class_risk": 0.1}, "must map classes to limits"),
        ({"max_risk": 0.1, "answer": "best"}, '"model", "corrected"'),
        ({"coverage_by_class": True}, "needs the share to cover"),
        ({"coverage_by_class": 0.95}, "True or False"),
    ],
)
def test_bad_guarantees_are_refused(detector, draw, arguments, message):
    with pytest.raises(lk.Error, match=message):
        detector.calibrate(*draw(20, 2), **arguments)


def test_the_summary_and_the_curve_tell_the_review_load_to_expect(calibrated, fitted, simulate):
    detector, result = calibrated, calibrated.assess(*simulate(4_000)[:2])
    share, softmax = (
        detector._policy.budget.review_share,
        detector._policy.budget.softmax_review_share,
    )
    assert share == pytest.approx(1 - result.accepted.mean(), abs=0.02)
    assert softmax > share + 0.05
    for text in (calibrated.summary(), repr(calibrated)):
        assert all(x in text for x in ("fitted on 1,000", f"{share:.1%}", f"{softmax:.1%}"))
    curve = detector._review_curve()
    assert curve.review_share[curve.max_risk == 0.02] == pytest.approx(share)
    for loads in (curve.review_share, fitted._review_curve().review_share):
        assert loads[0] == 1
        assert loads[-1] < 0.12


def test_probabilities_of_many_classes_keep_the_likeliest_exactly(simulate):
    table, logits, labels = simulate(60, classes=300)
    detector = lk.Detector.fit(table, logits, labels)
    result = detector.assess(table, logits)
    exact = detector._scorer.model.all_shares(Observation.of(table, logits))[:, :-1]
    assert result.probabilities.sum(axis=1) == pytest.approx(1)
    assert np.sort(result.probabilities)[:, -127:] == pytest.approx(np.sort(exact)[:, -127:])
    assert (result[5:9].probabilities == result.probabilities[5:9]).all()


def test_a_detector_of_the_first_format_gains_no_rules_by_being_saved(tmp_path):
    lk.Detector.load(V1 / "run" / "detector.json").save(tmp_path / "again.json")
    old, again = (
        lk.Detector.load(x) for x in (V1 / "run" / "detector.json", tmp_path / "again.json")
    )
    assert not again._scorer.cautious
    assert vars(again._policy) == vars(old._policy)
    assert again._digest == old._digest


def test_scarce_labels_teach_with_the_hard_samples_and_prove_with_the_rest(simulate, tmp_path):
    hard = {"signal": 0.7, "margin": 2.0}
    table, logits, labels = simulate(500, **hard)
    seen, new = Observation.of(table, logits, labels=labels), simulate(2_000, seed=5, **hard)
    detector = fit_and_calibrate(seen, "evidence", Guarantees(max_risk=0.04))
    assert detector._scorer.fitted_samples > 130
    assert detector._scorer.fitted_samples + detector._policy.calibrated_samples == 500
    detector.save(tmp_path / "detector.json")
    result = lk.Detector.load(tmp_path / "detector.json").assess(*new[:2])
    assert result.accepted.mean() > 0.4
    assert not result.accepted[detector._policy.screen.rules_out(Observation.of(*new[:2]))].any()
    assert detector.calibrate(*new, max_risk=0.1)._policy.screen is None
    assert fit_and_calibrate(seen, "evidence", Guarantees(max_risk=0.25))._policy.screen is None
    assert [fitting_size(x) for x in (8, 30, 400, 500, 3_000)] == [8, 10, 100, 150, 1_000]
