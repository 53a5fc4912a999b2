"""The chain of words' tags, against a sum over every sequence."""

import itertools

import numpy as np
import pytest

from layerknn.core.parts import from_tags
from layerknn.detector.entities import Chain

COUNTS = np.array([3, 0, 1, 4, 2])


def every_sequence(chain, words):
    found = {}
    for tags in itertools.product(range(5), repeat=len(words)):
        valid = all(y not in (2, 4) or x in (y - 1, y) for x, y in itertools.pairwise((0, *tags)))
        found[tags] = valid * chain.shares[words, tags].prod()
    return {tags: x / sum(found.values()) for tags, x in found.items() if x}


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_sum_over_all_valid_sequences(seed):
    random = np.random.default_rng(seed)
    shares = random.dirichlet(np.full(5, 0.5), COUNTS.sum())
    chain = Chain.of(shares, COUNTS)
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
