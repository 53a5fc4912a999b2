"""Models of entities give a row for each word, whose tags spell their own entities."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import layerknn as lk
from layerknn.core import parts, spans
from layerknn.core.tasks import task_of
from layerknn.data.batches import as_batch
from layerknn.models.entities import word_spans
from layerknn.models.problems import Attempts
from tests import toy_tasks as toys

TRAIN, (NEW, _) = toys.sentences(40), toys.sentences(20, 1)
SCRIPTS = [
    "Zoe\u0308, in Zürich 👩🏽‍💻🇫🇷!",
    "我在東京。",
    "\u200fשָׁלוֹם مرحبا Bob",
    "",
    " \n",
    "a\ufffdb",
]


def entities(classifier, texts):
    found = classifier(as_batch(texts))
    assert {len(x) for x in found.values()} == {len(found.outputs), found.words.counts.sum()}
    np.testing.assert_allclose(np.exp(found.outputs).sum(axis=1), 1, atol=1e-4)
    tags, places = (found.words.split(x) for x in (found.outputs.argmax(1), found.words.spans))
    labels = list(map(parts.from_tags, tags, places))
    assert all((parts.to_tags(*x) == y).all() for *x, y in zip(labels, places, tags, strict=True))
    return task_of(classifier.classes).public(labels)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in Paris, l'été (B2)", "in|Paris|,|l|'|été|(|B2|)"),
        (SCRIPTS[0], "Zoe\u0308|,|in|Zürich|👩🏽‍💻|🇫🇷|!"),
        (SCRIPTS[1] + "トヨタ 서울", "我|在|東|京|。|ト|ヨ|タ|서울"),
        (SCRIPTS[2], "שָׁלוֹם|مرحبا|Bob"),
        ("नई\u00a0दिल्ली می\u200cروم", "नई|दिल्ली|می\u200cروم"),
    ],
)
def test_words_end_where_entities_may(text, expected):
    assert "|".join(text[start:end] for start, end in word_spans(text)) == expected


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda found: [x[:3] for x in found],
        lambda found: [{"start": a, "end": b, "label": c, "score": d} for a, b, c, d in found],
        lambda found: SimpleNamespace(
            ents=[SimpleNamespace(start_char=a, end_char=b, label_=c) for a, b, c, _ in found]
        ),
    ],
)
def test_a_functions_spans_come_back(classifiers, form):
    _, found = classifiers(lambda x: map(form, toys.find_names(x)), TRAIN, encoder=toys.bag)
    assert list(found.classes.names) == ["LOC", "PER"]
    texts = NEW + SCRIPTS
    assert entities(found, texts) == [[x[:3] for x in row] for row in toys.find_names(texts)]
    assert entities(found, [""]) == [[]]
    york = found(as_batch(["New York"])).outputs
    np.testing.assert_allclose(np.exp(york.max(axis=1).sum()), 0.9, 1e-5)


def test_a_column_may_hold_spans_inside_words(classifiers):
    _, found = classifiers("column:said", TRAIN, encoder=toys.bag)
    said = [[(0, 5, "LOC"), (5, 8, "LOC")], []]
    assert entities(found, pd.DataFrame({"text": ["Parisian", "no"], "said": said})) == said


@pytest.mark.parametrize(
    ("bad", "message"),
    [([(0, 2, "PER"), (1, 3, "LOC")], "overlap"), ([(0, 4, "PER")], "outside"), (None, "a list")],
)
def test_impossible_spans_are_refused_with_their_row(classifiers, bad, message):
    def function(texts):
        return [bad if text == "odd" else toys.find_names([text])[0] for text in texts]

    _, found = classifiers(function, TRAIN, encoder=toys.bag)
    batch = as_batch([*NEW[:2], "odd", "", NEW[2]])
    before, problem, after = (x for _, x in Attempts(found, tolerant=True)(batch))
    assert message in problem
    joined, expected = found.join([before, after]), found(as_batch([*NEW[:2], "", NEW[2]]))
    np.testing.assert_array_equal(joined["encoder"], expected["encoder"])
    np.testing.assert_array_equal(joined.words.counts, expected.words.counts)
    assert found.join([]).words.spans.shape == (0, 2)
    strict = Attempts(found, tolerant=False)
    list(strict(as_batch(NEW)))
    with pytest.raises(lk.Error, match=f"Sample 22: .*{message}"):
        list(strict(batch))


def test_what_does_not_fit_is_refused(classifiers):
    with pytest.raises(lk.Error, match="encoder="):
        classifiers(toys.find_names, TRAIN)
    with pytest.raises(lk.Error, match="for each text"):
        classifiers(lambda texts: [], TRAIN, encoder=toys.bag)
    with pytest.raises(lk.Error, match="model gives other results"):
        classifiers(toys.find_names, TRAIN, {"model": lambda x: [[]] * len(x)}, encoder=toys.bag)


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("transformers")
    return pytest.importorskip("torch")


@pytest.mark.parametrize("strategy", ["first", "average", "max", "simple"])
def test_a_pipelines_entities_come_back(classifiers, torch, strategy):
    from transformers import pipeline

    model, tokenizer = toys.token_classifier(["I-PER", "B-LOC", "O", "B-PER", "I-LOC", "B-ORG"])
    own = pipeline(
        "ner", model, tokenizer=tokenizer, aggregation_strategy=strategy, ignore_labels=["O", "ORG"]
    )
    _, found = classifiers(own, TRAIN)
    expected = [[(x["start"], x["end"], x["entity_group"]) for x in row] for row in own(NEW)]
    assert entities(found, NEW) == expected
    assert sum(map(len, expected)) > 20


@pytest.mark.parametrize(
    ("kind", "tags"),
    [
        ("wordpiece", ["PER", "O", "LOC"]),
        ("bytes", ["O", *(f"{x}-{y}" for x in "BIES" for y in ("PER", "LOC"))]),
        ("sentencepiece", ["I-LOC", "I-PER", "B-LOC", "O"]),
    ],
)
def test_any_scheme_and_tokenizer_is_read_by_first_pieces(classifiers, torch, kind, tags):
    model, tokenizer = toys.token_classifier(tags, kind, most=128)
    _, found = classifiers((model, tokenizer), TRAIN)
    texts = [" ".join(text[a:b] for a, b in word_spans(text)) for text in NEW]
    rows = found(as_batch(texts))
    layers = rows.words.split(rows["hidden.1"])
    for text, own, layer in zip(texts, entities(found, texts), layers, strict=True):
        tokens = tokenizer(text, return_tensors="pt")
        result = model(**tokens, output_hidden_states=True)
        starts = word_spans(text)[:, 0].tolist()
        first = [tokens.word_to_tokens(tokens.char_to_word(x)).start for x in starts]
        said = [tags[i] for i in result.logits[0, first].argmax(1)]
        assert own == spans.of_tags(said, word_spans(text).tolist())
        np.testing.assert_allclose(layer, result.hidden_states[1][0, first].detach(), atol=1e-3)
    assert entities(found, SCRIPTS)[3:5] == entities(found, ["", "\u200b"]) == [[], []]


def test_long_texts_are_read_whole_with_little_padding(classifiers, torch):
    model, tokenizer = toys.token_classifier(most=32)
    # Without positions, a word's embedding is the same in any window.
    torch.nn.init.zeros_(model.bert.embeddings.position_embeddings.weight)
    _, found = classifiers((model, tokenizer), TRAIN, layers=["hidden.0", "hidden.2"])
    masks = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True
    )
    texts = [*NEW, *["a"] * 60]
    rows = found(as_batch([" ".join(texts), *texts]))
    whole, *apart = rows.words.split(rows["hidden.0"])
    np.testing.assert_allclose(whole, np.concatenate(apart), atol=1e-5)
    assert sum(x.sum() for x in masks) > 0.85 * sum(x.numel() for x in masks)


def test_a_folder_is_a_model_or_an_encoder(classifiers, torch, tmp_path):
    model, tokenizer = toys.token_classifier([f"LABEL_{index}" for index in range(5)])
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    folder = str(tmp_path / "model")
    with pytest.raises(lk.Error, match="class_names="):
        classifiers(folder, TRAIN)
    _, named = classifiers(folder, TRAIN, class_names=toys.WORD_TAGS)
    _, function = classifiers(toys.find_names, TRAIN, encoder=folder)
    own, encoded = named(as_batch(NEW))["hidden.1"], function(as_batch(NEW))["encoder"]
    np.testing.assert_allclose(encoded, own / np.linalg.norm(own, axis=1)[:, None], atol=1e-4)
    with pytest.raises(lk.Error, match="other weights or tags"):
        classifiers(folder, TRAIN, {"model": toys.token_classifier()}, class_names=toys.WORD_TAGS)
