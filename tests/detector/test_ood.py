from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import layerknn as lk
from layerknn.core.observation import Observation
from layerknn.detector import schema
from layerknn.detector.ood import DOUBT, FAR, NEAR, Novelty
from layerknn.detector.scorer import Scorer


def fit(table, logits, *_):
    return Novelty.fit(Observation.of(table, logits, "logits"))


def score(model, table, logits, *_):
    observation = Observation.of(table, logits, "logits")
    return model.score(observation, model.signals(observation))


def stretched(table, factors):
    """The table with each layer's distances multiplied by its factor."""
    return replace(table, distances=table.distances * np.float32(factors)[:, None])


def auroc(usual, unusual):
    return roc_auc_score([0] * len(usual) + [1] * len(unusual), [*usual, *unusual])


@pytest.mark.parametrize(("heldout", "layers"), [(39, 3), (199, 12)])
def test_p_values_of_usual_inputs_are_uniform(simulate, heldout, layers):
    table, logits, _ = simulate(4_000, layers=layers)
    rng, p_values = np.random.default_rng(0), []
    for _ in range(100):
        old, new = np.split(rng.permutation(len(table))[: heldout + 100], [heldout])
        model = fit(table[old], logits[old])
        p_values.append(model.p_value(score(model, table[new], logits[new])))
    # The score's scales come from the held-out inputs too, which costs a bias of order 1 / count.
    for level in 0.05, 0.1, 0.5:
        slack = 0.01 + (0.5 + level * layers / 2) / heldout
        assert np.mean(np.array(p_values) <= level) == pytest.approx(level, abs=slack)


def test_the_p_value_counts_held_out_scores_at_least_as_high(simulate):
    table, logits, labels = simulate(60)
    detector = lk.Detector.fit(table, logits, labels)
    heldout = detector.assess(table, logits)
    for result in heldout, detector.assess(*simulate(40, seed=1)[:2]):
        higher = (heldout.ood_score >= result.ood_score[:, None]).sum(axis=1)
        np.testing.assert_array_equal(result.ood_p_value, (1 + higher) / 61)


@pytest.mark.parametrize("factors", [(3, 3, 3), (30, 1, 1), (1, 1, 30)])
def test_distant_inputs_stand_out_however_sure_the_model_is(simulate, factors):
    model = fit(*simulate(500))
    table, logits, _ = simulate(200, seed=1)
    distant = score(model, stretched(table, factors), 1000 * logits)
    assert auroc(score(model, table, logits), distant) > 0.99


@pytest.mark.parametrize("kind", [np.asarray, lambda logits: softmax(logits, axis=1)])
def test_weak_outputs_stand_out_at_usual_distances(simulate, kind):
    table, logits, labels = simulate(300)
    detector = lk.Detector.fit(table, kind(logits), labels)
    usual, weak = (detector.assess(table, kind(x)).ood_score for x in (logits, logits / 100))
    assert auroc(usual, weak) > 0.85


def test_a_layer_that_knows_the_classes_counts_for_more(simulate):
    table, logits, _ = simulate(500, signal=4.0)
    table.labels[:, 0] = np.random.default_rng(0).integers(4, size=table.labels[:, 0].shape)
    model = fit(table, logits)
    assert (
        model.weights[0, 1] / model.weights[0, 0] < 0.2 * model.weights[1, 1] / model.weights[1, 0]
    )


def test_a_layers_unit_of_distance_does_not_matter(simulate):
    table, logits, _ = simulate(100)
    rescaled = stretched(table, (1e-12, 1, 1e20))
    expected = score(fit(table, logits), table, logits)
    assert score(fit(rescaled, logits), rescaled, logits) == pytest.approx(expected, rel=1e-4)


def test_an_inputs_score_does_not_depend_on_its_batch(simulate):
    table, logits, _ = simulate(50, layers=12)
    model = fit(table, logits)
    alone = [score(model, table[row], logits[[row]]).item() for row in range(50)]
    assert alone == score(model, table, logits).tolist()
    assert score(model, table[:0], logits[:0]).shape == (0,)


@pytest.mark.parametrize("k", [1, 10])
def test_dead_layers_and_constant_outputs_give_finite_scores(simulate, k):
    table, logits, _ = simulate(20, k=k)
    dead, constant = stretched(table, (0, 0, 0)), np.zeros_like(logits)
    model = fit(dead, constant)
    assert (model.p_value(score(model, dead, constant)) == 1).all()
    scores = score(model, stretched(table, (1e30, 1, 1)), logits)
    assert np.isfinite(scores).all()
    assert (model.p_value(scores) == 1 / 21).all()


def test_a_stored_model_gives_the_same_p_values(simulate):
    model, new = fit(*simulate(50)), simulate(50, seed=1)
    loaded = schema.read(schema.plain(model), Novelty, layers=3, classes=4)
    assert score(loaded, *new).tolist() == score(model, *new).tolist()
    assert loaded.p_value(score(model, *new)).tolist() == model.p_value(score(model, *new)).tolist()


@pytest.mark.parametrize(
    "damage",
    [{"typical": [1, 0, 1]}, {"typical": [1, 1]}, {"reference": []}, {"reference": [2, 1]}],
)
def test_a_damaged_model_is_refused(simulate, damage):
    with pytest.raises(ValueError, match=r"range|shape|some held-out|order"):
        schema.read(schema.plain(fit(*simulate(50))) | damage, Novelty, layers=3, classes=4)


def test_an_output_layer_that_agrees_with_itself_does_not_drown_the_others(simulate):
    table, logits, _ = simulate(500, signal=1.5)
    table.labels[:, -1] = logits.argmax(axis=1)[:, None]
    weights = fit(table, logits).weights[:3]
    counts = weights[:, NEAR] / weights[:, FAR]
    assert counts == pytest.approx(counts[-1], rel=0.15)


def test_about_one_usual_input_in_a_hundred_is_far_even_with_heavy_tails(simulate):
    table, logits, _ = simulate(8_000)
    factors = np.exp(0.2 * np.random.default_rng(0).standard_t(3, (8_000, 1, 1)), dtype=np.float32)
    seen = Observation.of(replace(table, distances=table.distances * factors), logits, "logits")
    model = Novelty.fit(seen[:4_000])
    far = model.remoteness(model.signals(seen[4_000:])) > model.limit
    assert far.mean() == pytest.approx(0.01, abs=0.005)


def test_an_input_between_two_classes_raises_doubt_whatever_its_logits(tmp_path):
    random, centres = np.random.default_rng(0), 8 * np.eye(3, 6, dtype=np.float32)
    labels = random.integers(3, size=700)
    points = centres[labels] + random.normal(size=(700, 6)).astype(np.float32)
    points[600:] += (centres[(labels[600:] + 1) % 3] - centres[labels[600:]]) / 2
    repository = lk.Repository.create(tmp_path, "euclidean")
    repository.add({"points": points[:300]}, labels[:300])
    table = repository.search({"points": points[300:]}, evidence=True)
    seen = Observation.of(table, 5.0 * np.eye(3)[labels[300:]], "logits")
    doubt = Novelty.fit(seen[:200]).signals(seen[200:])[:, DOUBT]
    assert auroc(doubt[:100], doubt[100:]) > 0.95
    # No usual input has a neighbour of another class, and still the signal keeps its scale.
    assert doubt.max() < 30


@pytest.mark.parametrize("usual", [600, 300])
def test_the_caution_goes_by_its_own_signals_also_where_the_score_has_others(simulate, usual):
    table, logits, labels = simulate(600)
    seen = Observation.of(table, logits, "logits", labels)
    scorer, _ = Scorer.fit(seen, seen[:usual], "evidence")
    far = replace(seen, table=replace(table, distances=3 * table.distances))
    ((_, rating),) = scorer.rated(far)
    assert scorer.model.reads(scorer.ood) == (usual == 600)
    np.testing.assert_array_equal(rating.shares, scorer.model.all_shares(far))
