import numpy as np

from benchmarks.tasks import audit, corpora, loads


def test_conll_words_become_spans(tmp_path):
    (tmp_path / "wnut17").mkdir()
    lines = "In\tO\nNew\tB-location\nYork\tI-location\nAl\tB-person\n\t\nHi\tO\n"
    (tmp_path / "wnut17" / corpora.WNUT_FILES["dev"]).write_text(lines)
    found = corpora.wnut(tmp_path, "dev")
    assert found.pair == (["In New York Al", "Hi"], [[(3, 11, "location"), (12, 14, "person")], []])


def test_errors_are_planted_in_exactly_a_tenth_of_the_texts():
    random = np.random.default_rng(0)
    tags = corpora.Corpus(["text"] * 200, [["a"], ["b", "c"]] * 100, list("abcd"))
    spans = corpora.Corpus(["Al met Bo"] * 200, [[(0, 2, "a"), (7, 9, "b")]] * 200, ["a", "b"])
    assert loads.are_wrong(audit.with_wrong_tags(tags, random, True).matrix, tags).sum() == 20
    spoilt = np.fromiter(audit.with_wrong_spans(spans, random).labels, object)
    assert loads.are_wrong(spoilt, spans).sum() == 20
