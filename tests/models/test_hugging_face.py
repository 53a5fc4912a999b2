"""Pipelines, sentence-transformers, language models and named encoders, with tiny weights."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers as tf
from PIL import Image
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from layerknn.data.batches import as_batch
from layerknn.models import encoders
from layerknn.models.label_words import LabelWords

pytestmark = [
    pytest.mark.filterwarnings("ignore:The model predicts the label"),
    pytest.mark.filterwarnings("ignore:The model's scores agree"),
]

WORDS = "the card is lost late fee yes no very not answer".split()  # noqa: SIM905
TEXTS = [" ".join(np.random.default_rng(i).choice(WORDS, 1 + i % 7)) for i in range(12)]
LABELS = ["bad", "good"] * 6
NAMES = {"id2label": {0: "bad", 1: "good"}, "label2id": {"bad": 0, "good": 1}}
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "initializer_range": 0.5,
}
IMAGES = [
    Image.fromarray(np.random.default_rng(i).integers(256, size=(16, 16, 3), dtype=np.uint8))
    for i in range(12)
]
SOUNDS = [
    {"array": np.sin(np.arange(2_000 + 300 * i) / (i + 1), dtype="f4"), "sampling_rate": 16_000}
    for i in range(12)
]


def tokenizer(words=WORDS):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return tf.BertTokenizer(vocab={word: i for i, word in enumerate([*special, *words])})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    audio = {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [5, 4]}
    audio |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    pairs = {
        "text": (
            tf.BertForSequenceClassification(tf.BertConfig(vocab_size=16, **SMALL, **NAMES)),
            tokenizer(),
        ),
        "image": (
            tf.ViTForImageClassification(
                tf.ViTConfig(image_size=16, patch_size=8, **SMALL, **NAMES)
            ),
            tf.ViTImageProcessor(size={"height": 16, "width": 16}),
        ),
        "audio": (
            tf.Wav2Vec2ForSequenceClassification(tf.Wav2Vec2Config(**audio, **SMALL, **NAMES)),
            tf.Wav2Vec2FeatureExtractor(),
        ),
    }
    root = tmp_path_factory.mktemp("models")
    for kind, parts in pairs.items():
        for part in parts:
            part.save_pretrained(root / kind)
    return {kind: str(root / kind) for kind in pairs}


def captured(monitor, data):
    return monitor._classifier(as_batch(data))


def second_share(monitor, data):
    return torch.tensor(captured(monitor, data).outputs).softmax(1)[:, 1]


@pytest.mark.parametrize("kind", ["text", "image", "audio"])
def test_a_pipeline_scores_as_it_does_alone_and_shows_its_layers(folders, run, kind):
    samples = {"text": TEXTS, "image": IMAGES, "audio": SOUNDS}[kind]
    pipeline = tf.pipeline(f"{kind}-classification", folders[kind])
    views = ["mirror"] if kind == "image" else None
    lk.Monitor.build(pipeline, (samples, LABELS), run, encoder=folders[kind], views=views)
    given = [sample["array"] for sample in samples] if kind == "audio" else samples
    scores = [{x["label"]: x["score"] for x in row} for row in pipeline(given, top_k=2)]
    for model in (pipeline, pipeline.model):
        monitor = lk.Monitor.open(run, model)
        expected = [row["good"] for row in scores]
        np.testing.assert_allclose(second_share(monitor, samples), expected, atol=1e-4)
    layers = monitor.repository.layers
    assert len(layers) > 3 and layers[-1] == "encoder"
    assert monitor.repository.class_names == ("bad", "good")
    if kind == "image":
        mirrored = [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in samples]
        seen = captured(monitor, samples).views[:, 0]
        np.testing.assert_allclose(seen, captured(monitor, mirrored).outputs, atol=1e-5)
    pipeline.model.classifier.bias.data += 1
    with pytest.raises(lk.Error, match="other weights"):
        lk.Monitor.open(run, pipeline)


@pytest.mark.parametrize("kind", ["text", "image", "audio"])
def test_a_named_encoder_alone_classifies_and_reopens_by_itself(folders, run, kind):
    random = np.random.default_rng(0)
    labels = np.arange(50) % 2
    samples = {
        "text": lambda y: " ".join([*[WORDS[y]] * 30, *random.choice(WORDS, 3)]),
        "image": lambda y: Image.fromarray(
            random.integers(50, size=(16, 16, 3), dtype="u1") + 200 * y
        ),
        "audio": lambda y: {
            "array": np.sin(np.arange(2_000) / (1 + 5 * y + random.random()), dtype="f4"),
            "sampling_rate": 16_000,
        },
    }
    given = [samples[kind](int(y)) for y in labels]
    lk.Monitor.from_labelled(None, (given[:40], labels[:40]), run, folders[kind], None)
    assert (lk.Monitor.open(run).assess(given[40:]).prediction == labels[40:]).mean() >= 0.9


def test_pairs_are_tokenised_together(folders, run):
    model = tf.AutoModelForSequenceClassification.from_pretrained(folders["text"])
    data = {"text": TEXTS, "text_pair": TEXTS[::-1], "label": LABELS}
    lk.Monitor.build((model, tokenizer()), data, run)
    expected = model(**tokenizer()(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")).logits
    monitor = lk.Monitor.open(run, model)
    np.testing.assert_allclose(captured(monitor, data).outputs, expected.detach(), atol=1e-5)
    with pytest.raises(lk.Error, match="built on pairs"):
        captured(monitor, {"text": TEXTS})


def test_other_pipelines(folders, bag, run):
    with pytest.raises(lk.Error, match="is no classifier"):
        lk.Monitor.build(tf.pipeline("feature-extraction", folders["text"]), (TEXTS, LABELS), run)
    pipeline = tf.pipeline("zero-shot-classification", folders["text"])
    with pytest.raises(lk.Error, match="needs the classes"):
        lk.Monitor.build(pipeline, (TEXTS, LABELS), run, encoder=bag)
    data = TEXTS[:4], ["no", "yes"] * 2
    lk.Monitor.build(pipeline, data, run, encoder=bag, class_names=["no", "yes"])
    said = pipeline(TEXTS[0], ["no", "yes"])
    outputs = captured(lk.Monitor.open(run, pipeline, encoder=bag), TEXTS[:1]).outputs
    assert outputs[0, 1] == pytest.approx(said["scores"][said["labels"].index("yes")])


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_sentence_transformers(folders, tmp_path, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(folders["text"]), modules.Pooling(16, pooling)]
    body = SentenceTransformer(modules=parts, device="cpu")
    vectors = body.encode(TEXTS)
    body.save(str(tmp_path / "body"), create_model_card=False)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    by_name = encoders.load(tmp_path / "body")(as_batch(TEXTS))["encoder"]
    np.testing.assert_allclose(by_name, units, atol=1e-5)

    estimator, linear = LogisticRegression().fit(vectors, LABELS), torch.nn.Linear(16, 2)
    whole = SentenceTransformer(modules=[*parts, modules.Dense(16, 2)], device="cpu")
    models = [
        ((body, estimator), estimator.predict_proba(vectors)),
        ((body, linear), linear(torch.tensor(vectors)).detach()),
        (whole, whole.encode(TEXTS)),
    ]
    for index, (model, expected) in enumerate(models):
        lk.Monitor.build(model, (TEXTS, LABELS), tmp_path / str(index))
        found = captured(lk.Monitor.open(tmp_path / str(index), model), TEXTS)
        np.testing.assert_allclose(found.outputs, expected, atol=1e-4)
        np.testing.assert_allclose(found["embedding"], vectors, atol=1e-5)
    with pytest.raises(lk.Error, match="other weights"):
        lk.Monitor.open(tmp_path / "1", (body, torch.nn.Linear(16, 2)))
    with pytest.raises(lk.Error, match="has no head"):
        lk.Monitor.build(body, (TEXTS, LABELS), tmp_path / "none")


@pytest.mark.parametrize("words", [["no", "yes"], ["very late", "very lost", "very", "no"]])
def test_label_words_score_as_the_model_does_one_prompt_at_a_time(run, words):
    torch.manual_seed(0)
    config = tf.LlamaConfig(vocab_size=16, max_position_embeddings=32, **SMALL)
    model, tokens = tf.LlamaForCausalLM(config), tokenizer()
    tokens.chat_template = "[CLS] {{ messages[0].content }} answer"
    tokens.eos_token = "[SEP]"
    picker = LabelWords(model, "the {text} is", words, tokenizer=tokens)
    monitor = lk.Monitor.build(picker, (TEXTS, words * (12 // len(words))), run)
    assert monitor.repository.class_names == tuple(words)
    assert model.training
    found = captured(monitor, TEXTS)
    for row, text in enumerate(TEXTS[:7]):
        prompt = tokens.encode(f"[CLS] the {text} is answer", add_special_tokens=False)
        result = model(torch.tensor([prompt]), output_hidden_states=True)
        np.testing.assert_allclose(
            found["hidden.2"][row], result.hidden_states[2][0, -1].detach(), atol=1e-4
        )
        for column, word in enumerate(words):
            ending = tokens.encode(word, add_special_tokens=False)
            scores = model(torch.tensor([prompt + ending])).logits[0].log_softmax(1)
            expected = sum(scores[len(prompt) - 1 + i, x].item() for i, x in enumerate(ending))
            if word == "very":  # Anything may follow but the rest of the longer words.
                onward = tokens.convert_tokens_to_ids(["late", "lost"])
                expected += (1 - scores[-1, onward].exp().sum()).log().item()
            assert found.outputs[row, column] == pytest.approx(expected, abs=1e-3)
    with pytest.warns(UserWarning, match="texts are cut"):
        captured(monitor, ["very " * 100])
    with pytest.raises(lk.Error, match="another prompt"):
        lk.Monitor.open(run, LabelWords(model, "{text} is", words, tokenizer=tokens))
    with pytest.raises(lk.Error, match='cannot tell the words "cat", "dog" apart'):
        LabelWords(model, "{text}", ["cat", "dog"], tokenizer=tokens)


def test_a_named_encoder_sees_true_colours_in_normalised_tensors(folders, run):
    encoder = encoders.load(folders["image"])
    expected = encoder(as_batch(IMAGES))["encoder"]
    pixels = np.stack(IMAGES)
    mean, deviation = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.3, 0.25])
    normalised = ((pixels / 255 - mean) / deviation).transpose(0, 3, 1, 2)
    for index, array in enumerate([pixels, pixels / 255, normalised]):
        data = array, [0, 1] * 6
        lk.Monitor.build(lambda x: [0] * len(x), data, run / str(index), encoder=folders["image"])
        monitor = lk.Monitor.open(run / str(index), lambda x: [0] * len(x))
        stored = monitor.repository._vectors("encoder", np.arange(12))
        np.testing.assert_allclose(stored, expected, atol=1e-5)
        np.testing.assert_allclose(captured(monitor, array[:1])["encoder"], expected[:1], atol=1e-5)
    with pytest.raises(lk.Error, match="takes image samples"):
        encoder(as_batch(TEXTS))


def test_timm_encoders_and_changed_weights(tmp_path, run):
    def save():
        model = timm.create_model("test_resnet").eval()
        timm.models._hub.save_for_hf(model, tmp_path / "timm", safe_serialization=True)
        return model

    model = save()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    maps = model.forward_features(torch.stack(list(map(transform, IMAGES[:2]))))
    expected = torch.nn.functional.normalize(model.forward_head(maps, pre_logits=True)).detach()
    for name in (f"timm:{tmp_path / 'timm'}", tmp_path / "timm"):
        found = encoders.load(name)(as_batch(IMAGES[:2]))["encoder"]
        np.testing.assert_allclose(found, expected, atol=1e-5)
    lk.Monitor.build("column:said", (IMAGES[:2], [0, 1]), run, encoder=tmp_path / "timm")
    save()
    with pytest.raises(lk.Error, match="encoder gives other results"):
        lk.Monitor.open(run, "column:said")


def test_unreadable_files_and_encoders_are_named(folders, tmp_path):
    for kind, name in [("audio", "bad.wav"), ("image", "bad.png")]:
        (tmp_path / name).write_text("not media")
        with pytest.raises(lk.Error, match=f"Cannot read the {kind} .*{name}"):
            encoders.load(folders[kind])(as_batch([tmp_path / name]))
    with pytest.raises(lk.Error, match=r"has no config\.json"):
        encoders.load(tmp_path)


def test_a_name_that_is_too_long_for_a_file_is_refused_like_any_other(folders):
    long = "a" * 300
    with pytest.raises(lk.Error, match="There is no file aaa"):
        encoders.load(folders["image"])(as_batch([f"{long}.png"]))
    for name in (long, f"timm:{long}"):
        with pytest.raises(lk.Error, match="Cannot load the encoder"):
            encoders.load(name)


@pytest.fixture
def paths(tmp_path):
    for index, image in enumerate(IMAGES):
        image.save(tmp_path / f"{index}.png")
    return [tmp_path / f"{index}.png" for index in range(len(IMAGES))]


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_a_network_takes_the_paths_of_images(folders, paths, run, library):
    from torchvision import transforms

    if library == "transformers":
        model = network = tf.AutoModelForImageClassification.from_pretrained(folders["image"])
        pixels = tf.AutoImageProcessor.from_pretrained(folders["image"])(IMAGES).pixel_values
        expected = network(torch.stack(list(map(torch.as_tensor, pixels)))).logits
    else:
        small = {"input_size": (3, 32, 32)}
        network = timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay=small)
        model = network.eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        if library == "torchvision":
            transform = transforms.Compose([transforms.Resize(24), transforms.ToTensor()])
            model = network, transform
        expected = network(torch.stack(list(map(transform, IMAGES))))
    lk.Monitor.build(model, (paths, [0, 1] * 6), run, views=["mirror"])
    monitor, names = lk.Monitor.open(run, model), list(map(str, paths))
    frames = pd.DataFrame({"file": names}), pd.DataFrame({"path": paths, "size": 1})
    for form in (paths, names, np.array(names), IMAGES, *frames):
        np.testing.assert_allclose(captured(monitor, form).outputs, expected.detach(), atol=1e-5)
    with pytest.raises(lk.Error, match=r"There is no file gone\.png"):
        captured(monitor, ["gone.png"])
    with pytest.raises(lk.Error, match=r"gone\.png \(No such file"):
        captured(monitor, [names[0], "gone.png"])


def test_a_column_of_paths_beside_the_answers(folders, paths, run):
    table = pd.DataFrame({"path": paths, "camera": "a", "said": LABELS, "label": LABELS})
    monitor = lk.Monitor.build("column:said", table, run, encoder=folders["image"])
    expected = encoders.load(folders["image"])(as_batch(IMAGES))["encoder"]
    np.testing.assert_allclose(captured(monitor, table)["encoder"], expected, atol=1e-5)


def test_deep_images_that_would_be_black_get_a_warning(folders, tmp_path):
    Image.fromarray(np.full((16, 16), 4_000, "u2")).save(tmp_path / "scan.png")
    with pytest.warns(UserWarning, match="only 12 bits.*Convert them"):
        encoders.load(folders["image"])(as_batch([tmp_path / "scan.png"]))


def test_another_preprocessor_is_refused(folders, tmp_path):
    model = tf.AutoModelForSequenceClassification.from_pretrained(folders["text"])
    lk.Monitor.build((model, tokenizer()), (TEXTS, LABELS), tmp_path / "a")
    with pytest.raises(lk.Error, match="preprocessor gives other results"):
        lk.Monitor.open(tmp_path / "a", (model, tokenizer(WORDS[::-1])))
    pipeline = tf.pipeline("image-classification", folders["image"])
    lk.Monitor.build(pipeline, (IMAGES, LABELS), tmp_path / "b")
    pipeline.image_processor.do_normalize = False
    with pytest.raises(lk.Error, match="preprocessor gives other results"):
        lk.Monitor.open(tmp_path / "b", pipeline)


def test_a_decoder_without_a_padding_token_opens_as_it_was_saved(run):
    def loaded():
        torch.manual_seed(0)
        return tf.LlamaForSequenceClassification(tf.LlamaConfig(vocab_size=16, **SMALL, **NAMES))

    lk.Monitor.build((loaded(), tokenizer()), (TEXTS, LABELS), run)
    tokens = dict(tokenizer()(TEXTS[:1], return_tensors="pt", return_token_type_ids=False))
    expected = loaded().eval()(**tokens).logits.detach()
    for model, given in [(loaded(), tokens), ((loaded(), tokenizer()), TEXTS)]:
        found = captured(lk.Monitor.open(run, model), given).outputs
        np.testing.assert_allclose(found[:1], expected, atol=1e-5)


@pytest.mark.parametrize("side", ["right", "left"])
def test_texts_of_unlike_lengths_run_in_groups(classifiers, side):
    torch.manual_seed(0)
    model = tf.BertForSequenceClassification(tf.BertConfig(vocab_size=16, **SMALL, **NAMES))
    (tool := tokenizer()).padding_side = side
    pipeline = tf.pipeline("text-classification", model, tokenizer=tool, device="cpu")
    classifier, shapes = classifiers(pipeline, (TEXTS, LABELS))[0], []
    texts = [*TEXTS[:5], "card " * 500, *TEXTS * 8]
    alone = [classifier(as_batch([text])) for text in texts[:8]]
    model.bert.embeddings.register_forward_hook(lambda _, x, found: shapes.append(found.shape[:2]))
    together = classifier(as_batch(texts))
    assert shapes[-1] == (1, 502)
    assert sum(count for count, _ in shapes) == len(texts)
    np.testing.assert_allclose(together.outputs[:8], [x.outputs[0] for x in alone], atol=1e-4)
    for layer, vectors in together.items():
        np.testing.assert_allclose(vectors[:8], [x[layer][0] for x in alone], atol=1e-4)
