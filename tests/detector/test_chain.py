"""The chain of words' tags, against a sum over every sequence."""

import itertools

import numpy as np
import pytest

from layerknn.core.parts import from_tags
from layerknn.detector.chain import WEIGHTS, Chain

COUNTS = np.array([3, 0, 1, 4, 2])


def every_sequence(chain, words):
    found = {}
    for tags in itertools.product(range(5), repeat=len(words)):
        steps = chain._steps[(0, *tags), (*tags, 0)].prod()
        found[tags] = steps * np.exp((1 + chain.weights[0]) * chain.logs[words, tags].sum())
    return {tags: x / sum(found.values()) for tags, x in found.items() if x}


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_sum_over_all_valid_sequences(seed):
    random = np.random.default_rng(seed)
    shares = random.dirichlet(np.full(5, 0.5), COUNTS.sum())
    chain = Chain.of(shares, COUNTS, random.normal(0, 0.4, WEIGHTS))
    best, entities = chain.likeliest(), {}
    for text in np.flatnonzero(COUNTS):
        words = np.flatnonzero(chain.texts == text)
        chances, marginals = every_sequence(chain, words), np.zeros((len(words), 5))
        assert tuple(best[words]) == max(chances, key=chances.get)
        assert np.exp(chain.log_probability(best)[text]) == pytest.approx(max(chances.values()))
        for tags, chance in chances.items():
            marginals[np.arange(len(words)), tags] += chance
            for entity in from_tags(np.array(tags), np.column_stack([words, words])):
                entities[entity] = entities.get(entity, 0) + chance
        assert chain.marginals[words] == pytest.approx(marginals)
    assert chain.of_entities(*np.array(list(entities)).T) == pytest.approx([*entities.values()])
    assert {*map(tuple, chain.likely(0.05))} == {x for x, p in entities.items() if p >= 0.05}


def test_it_learns_that_the_words_of_an_entity_go_together():
    # Half of the texts are one entity of two words, and the words alone do not tell which.
    truth, counts = np.tile([1, 2, 0, 0], 100), np.full(200, 2)
    shares = np.tile([[0.5, 0.5, 0], [0.5, 0, 0.5]], (200, 1))
    chain = Chain.of(shares, counts, np.zeros(WEIGHTS))
    fitted = Chain.of(shares, counts, chain.fitted(truth, np.ones(200)))
    pair = np.array([[0], [1], [0]])
    assert chain.of_entities(*pair) == pytest.approx(1 / 3)
    assert fitted.of_entities(*pair) == pytest.approx(0.5, abs=0.03)
