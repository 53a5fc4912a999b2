"""Encoders, adapters and language models are called as by their libraries, also in older runs."""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.linear_model import LogisticRegression
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

import layerknn as lk
from layerknn.data.batches import as_batch
from layerknn.models import encoders, schema
from tests.models.test_own_predictions import (
    PAIRS,
    SMALL,
    TEXTS,
    bert,
    body,
    lengths,
    thresholded,
    tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts the label")
DATA = TEXTS[:8], [0, 1] * 4
NOTICE = "w0 w1 " * 20


def saved(folder, *parts, **options):
    first = modules.Transformer(bert(folder / "bert", "Model"), max_seq_length=24)
    model = SentenceTransformer(modules=[first, *parts], device="cpu", **options)
    model.save(str(folder / "encoder"), create_model_card=False)
    return model, folder / "encoder"


def vectors(encoder, samples):
    loaded = encoder if isinstance(encoder, encoders.Encoder) else encoders.load(encoder)
    return loaded(as_batch((samples, [0] * len(samples))))["encoder"]


@pytest.mark.parametrize(
    ("mode", "dense", "prompt", "plain"),
    [
        ("mean", False, None, True),
        ("cls", False, None, True),
        ("lasttoken", False, None, True),
        ("max", False, None, False),
        (["mean", "cls"], False, None, False),
        ("mean", True, None, False),
        ("mean", False, "task", False),
    ],
)
def test_a_named_encoder_gives_its_library_s_vectors_or_asks_for_it(
    tmp_path, monkeypatch, mode, dense, prompt, plain
):
    parts = modules.Pooling(16, mode), *[modules.Dense(16, 8)] * dense, modules.Normalize()
    model, name = saved(tmp_path, *parts, prompts={"task": "w1 "}, default_prompt_name=prompt)
    for samples in (TEXTS[:8], PAIRS[:8]):
        np.testing.assert_allclose(vectors(name, samples), model.encode(samples), atol=1e-5)
    monkeypatch.setattr(encoders, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    if plain:
        np.testing.assert_allclose(vectors(name, DATA[0]), model.encode(DATA[0]), atol=1e-5)
    else:
        with pytest.raises(lk.Error, match=r"layerknn\[sentence-transformers\]"):
            encoders.load(name)


def test_every_word_of_a_long_text_counts_up_to_a_limit(tmp_path):
    model, name = saved(tmp_path, modules.Pooling(16), modules.Normalize())
    words = tokenizer()
    words.model_max_length = 24
    words.save_pretrained(tmp_path / "bert")
    long = NOTICE.split()
    changed = [" ".join([*long[:i], "w9", *long[i + 1 :]]) for i in range(len(long))]
    for encoder in map(encoders.load, (name, model, tmp_path / "bert")):
        for samples in ([NOTICE, *changed], [("w5", text) for text in (NOTICE, *changed)]):
            found = vectors(encoder, samples)
            assert np.linalg.norm(found[1:] - found[0], axis=1).min() > 1e-3
            np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
        mixed = vectors(encoder, [NOTICE, TEXTS[0], ""])
        np.testing.assert_allclose(mixed[1], model.encode(TEXTS[0]), atol=1e-5)
        with pytest.raises(lk.Error, match="at most 250,000"):
            encoder(as_batch(["w1 " * 100_000]))


@pytest.mark.parametrize("by_library", [False, True])
def test_the_end_of_a_long_sound_counts_up_to_a_limit(tmp_path, monkeypatch, by_library):
    sizes = {"conv_dim": [8, 8], "conv_stride": [20, 20], "conv_kernel": [20, 20]}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    tf.Wav2Vec2Model(tf.Wav2Vec2Config(**sizes, **SMALL)).save_pretrained(tmp_path)
    tf.Wav2Vec2FeatureExtractor(sampling_rate=1_000).save_pretrained(tmp_path)
    if by_library:
        (tmp_path / "vocab.json").write_text('{"<pad>": 0}')
        SentenceTransformer(str(tmp_path), device="cpu").save(
            str(tmp_path), create_model_card=False
        )
    wave = np.sin(np.arange(40_000) / 3)
    waves = wave, np.r_[wave[:31_000], wave[31_000:] ** 8]
    sounds = [{"array": x, "sampling_rate": 1_000} for x in waves]
    first, second = vectors(tmp_path, sounds)
    assert np.linalg.norm(first - second) > 1e-3
    monkeypatch.setattr(encoders, "LONGEST_SECONDS", 39)
    with pytest.raises(lk.Error, match="has 40 seconds"):
        vectors(tmp_path, sounds)


def test_an_adapter_gets_the_revision_of_its_base_and_of_that_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (repository := tmp_path / "models--team--base").joinpath("refs").mkdir(parents=True)
    (repository / "refs" / "v1").write_text("a" * 40)
    bert(repository / "snapshots" / ("a" * 40))  # It has no main branch at all.
    base = tf.AutoModelForSequenceClassification.from_pretrained("team/base", revision="v1")
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora, revision="v1").eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    monitor = lk.Monitor.build(tmp_path / "adapter", DATA, tmp_path / "run")
    expected = model(**tokenizer()(DATA[0], padding=True, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(monitor._classifier(as_batch(DATA[0])).outputs, expected, atol=1e-5)


TOKENS = ["<unk>", "<eos>", "<a>", "<think>", "\n", "text", "A:", " A:", "lost", " lost"]
TOKENS += [gap + word for gap in ("", " ") for word in ("bad", "good", "Bad", "Good", "card")]


def speaker(following):
    """A language model whose likeliest next token depends on the last, and its tokenizer."""
    core = Tokenizer(models.WordLevel({x: i for i, x in enumerate(TOKENS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n| ?\S+"), "isolated")
    core.add_special_tokens(TOKENS[:4])
    words = tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", unk_token="<unk>")
    sizes = {"hidden_size": len(TOKENS), "initializer_range": 1e-4}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=len(TOKENS), **SMALL | sizes))
    model.model.embed_tokens.weight.data = torch.eye(len(TOKENS))
    model.lm_head.weight.data.zero_()
    for (last, token), logit in following.items():
        model.lm_head.weight.data[TOKENS.index(token), TOKENS.index(last)] = logit
    return model, words


CHAT = "{{ messages[0].content }}<a>{% if messages[1] %}OPENING{{ messages[1].content }}{% endif %}"
# The template's opening, the prompt, the words, and what follows what. The second word is right.
SPEAKERS = {
    "chat": ("", "{text}", ["bad", "good"], {("<a>", "good"): 2, ("<a>", " bad"): 1}),
    "space": (" ", "{text}", ["bad", "good"], {("<a>", " good"): 2, ("<a>", "bad"): 1}),
    "thought": ("<think>", "{text}", ["bad", "good"], {("<think>", "good"): 2, ("<a>", "bad"): 1}),
    "by hand": (None, "{text}<a>", ["bad", "good"], {("<a>", "good"): 2, ("<a>", " bad"): 1}),
    "capital": (None, "{text} A:", ["bad", "good"], {(" A:", " Good"): 2, (" A:", " bad"): 1}),
    "prefix": (
        None,
        "{text} A:",
        ["card lost", "card"],
        {(" card", "\n"): 2, (" card", " lost"): 1},
    ),
    "plain": (None, "{text} A:", ["bad", "good"], {(" A:", " good"): 2}),
}


def picker(name):
    opening, prompt, words, following = SPEAKERS[name]
    model, tokens = speaker(following)
    tokens.chat_template = None if opening is None else CHAT.replace("OPENING", opening)
    return lk.LabelWords(model, prompt, words, tokenizer=tokens)


@pytest.mark.parametrize("name", SPEAKERS)
def test_label_words_are_scored_as_the_model_spells_them(name):
    _, scores = picker(name)(as_batch(["text", "text lost"]))
    assert (scores[:, 1] > scores[:, 0] + 1).all()


def test_setfit_s_labels_name_its_classes(tmp_path, run):
    head = thresholded((model := body(tmp_path)).encode(TEXTS))
    parts = {"model_body": model, "model_head": head, "normalize_embeddings": False}
    monitor = lk.Monitor.build(SimpleNamespace(**parts, labels=["z", "a"]), DATA, run)
    assert monitor.repository.class_names == ("z", "a")


@pytest.fixture
def reopened(monkeypatch, run):
    """Builds a run under the version that release 2.0 wrote, and opens it."""

    def reopen(model, data=DATA, **options):
        with monkeypatch.context() as patch:
            patch.setattr(schema, "VERSION", 1)
            patch.setattr(encoders, "load", partial(encoders.load, whole=False))
            lk.Monitor.build(model, data, run, **options)
        return lk.Monitor.open(run, model, **options)

    return reopen


def headed(folder, head):
    model = body(folder)
    return model, head(model.encode(TEXTS))


def text_pipeline(folder, **options):
    return tf.pipeline("text-classification", bert(folder), **options)


MISCALLED = {
    "threshold": lambda x: headed(x, thresholded),
    "pooling": lambda x: body(x, modules.Dense(16, 2)),
    "prompt": lambda x: CrossEncoder(bert(x), prompts={"a": "w1 "}, default_prompt_name="a"),
    "tokens": lambda x: text_pipeline(x, add_special_tokens=False),
    **{x: lambda _, x=x: picker(x) for x in ("chat", "thought", "by hand", "prefix")},
}
RIGHTLY_CALLED = {
    "estimator": lambda x: headed(x, lambda v: LogisticRegression().fit(v, np.arange(120) % 2)),
    "cross-encoder": lambda x: CrossEncoder(bert(x)),
    "pipeline": lambda x: text_pipeline(x, truncation=True, max_length=8),
    **{x: lambda _, x=x: picker(x) for x in ("space", "plain")},
}


@pytest.mark.parametrize("name", MISCALLED)
def test_an_older_run_with_other_predictions_than_the_model_s_is_refused(reopened, tmp_path, name):
    with pytest.raises(lk.Error, match=r"overlooked.*Build the run again"):
        reopened(MISCALLED[name](tmp_path))


@pytest.mark.parametrize("name", RIGHTLY_CALLED)
def test_any_other_older_run_opens(reopened, tmp_path, name):
    assert len(reopened(RIGHTLY_CALLED[name](tmp_path)).repository) == 8


def test_an_older_run_keeps_the_vectors_of_its_encoder(reopened, tmp_path):
    model, name = saved(tmp_path, modules.Pooling(16), modules.Normalize())
    found = reopened(lambda x: lengths(x)[:, :2], encoder=name)._classifier(as_batch([NOTICE]))
    np.testing.assert_allclose(found["encoder"], model.encode([NOTICE]), atol=1e-5)
