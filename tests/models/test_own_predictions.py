"""Every kind of model that the docs list gets the predictions of its own library."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import layerknn as lk

COUNT, TRAIN, HELD, NEW = 120, slice(30), slice(30, 80), slice(80, None)
RANDOM = np.random.default_rng(0)
WORDS = [f"w{i}" for i in range(30)]
TEXTS = [" ".join(RANDOM.choice(WORDS, 4 + i % 5)) for i in range(COUNT)]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
ROWS = RANDOM.normal(size=(COUNT, 4)).astype("f4")
IMAGES = [Image.fromarray(RANDOM.integers(256, size=(4, 4, 3), dtype="u1")) for _ in TEXTS]
SOUNDS = [
    {"array": np.sin(np.arange(1_600 + i) * RANDOM.random(), dtype="f4"), "sampling_rate": 16_000}
    for i in range(COUNT)
]
# What the estimators are fitted on.
SEEN = RANDOM.normal(size=(200, 4)).astype("f4")
TRUTH = (SEEN[:, 0] + RANDOM.normal(size=200) > 0).astype(int)
SMALL = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.5}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 2}
KINDS = {}


def kind(make):
    """`make` takes a folder. It gives the model, samples, its library's answers and options."""
    KINDS[make.__name__] = make
    return make


def tokenizer():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return import_module("transformers").BertTokenizer({x: i for i, x in enumerate(vocabulary)})


def bert(folder, head="ForSequenceClassification", **options):
    tf = import_module("transformers")
    tf.set_seed(0)
    model = getattr(tf, f"Bert{head}")(tf.BertConfig(vocab_size=35, **SMALL, **options))
    for part in (model, tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def balanced(head, run):
    """Moves the bias of `head` so that its answers vary, and gives what `run` returns then."""
    torch, seen = import_module("torch"), []
    with torch.no_grad():
        with head.register_forward_hook(lambda _, __, scores: seen.append(scores)):
            run()
        head.bias -= torch.cat(seen).mean(0)
        return run()


def piped(pipeline, samples):
    results = balanced(pipeline.model.classifier, lambda: pipeline(samples, top_k=1))
    return [pipeline.model.config.label2id[best["label"]] for (best,) in results]


def perceptron():
    torch = import_module("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    return model.eval(), balanced(model[2], lambda: model(torch.tensor(ROWS)).argmax(1))


def body(folder, *more):
    library = import_module("sentence_transformers")
    parts = library.sentence_transformer.modules
    pooling = parts.Pooling(16, "max", include_prompt=False)
    return library.SentenceTransformer(
        modules=[parts.Transformer(bert(folder, "Model")), pooling, *more],
        prompts={"task": "w1 w2 w3 "},
        default_prompt_name="task",
        device="cpu",
    )


def thresholded(vectors):
    labels = vectors[:, 0] > np.median(vectors[:, 0])
    head = FixedThresholdClassifier(LogisticRegression(), threshold=0.47)
    return head.fit(vectors, labels.astype(int))


def lengths(samples):
    """An encoder of texts or pairs."""
    return np.array([[len(str(x)), *map(str(x).count, "0123456789")] for x in samples])


@kind
def torch_module(folder):
    model, answers = perceptron()
    return model, ROWS, answers


@kind
def keras_model(folder):
    keras = import_module("keras")
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(8, "tanh"), keras.layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((4,)), *layers])
    return model, ROWS, model.predict(ROWS, verbose=0)[:, 0] > 0.5


@kind
def onnx_file(folder):
    onnx, runtime = import_module("onnx"), import_module("onnxruntime")
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17]> net (float[n, 4] x) => (float[n, 2] y)
        { a = MatMul(x, first) b = Tanh(a) y = MatMul(b, second) }"""
    )
    for name, weights in {"first": SEEN[:4], "second": SEEN[4:8, :2]}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path := folder / "model.onnx")
    return path, ROWS, runtime.InferenceSession(path).run(None, {"x": ROWS})[0].argmax(1)


@kind
def timm_model(folder):
    timm, torch = import_module("timm"), import_module("torch")
    torch.manual_seed(0)
    small = {"input_size": (3, 32, 32)}
    model = timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay=small).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack(list(map(transform, IMAGES)))
    return model, IMAGES, balanced(model.fc, lambda: model(pixels).argmax(1))


@kind
def text_folder(folder):
    pipeline = import_module("transformers").pipeline("text-classification", bert(folder))
    answers = piped(pipeline, TEXTS)
    pipeline.save_pretrained(folder)
    return folder, TEXTS, answers


@kind
def text_pipeline_with_options(folder):
    options = {"add_special_tokens": False, "truncation": "only_second", "max_length": 10}
    pipeline = import_module("transformers").pipeline(
        "text-classification", bert(folder), function_to_apply="sigmoid", **options
    )
    return pipeline, PAIRS, piped(pipeline, [{"text": a, "text_pair": b} for a, b in PAIRS])


@kind
def text_pipeline_that_does_not_cut(folder):
    pipeline = import_module("transformers").pipeline("text-classification", bert(folder))
    pipeline.tokenizer.model_max_length = 4
    return pipeline, TEXTS, piped(pipeline, TEXTS)


@kind
def pipeline_subclass(folder):
    tf = import_module("transformers")

    class Swapping(tf.TextClassificationPipeline):
        def preprocess(self, pair):
            return super().preprocess({"text": pair["text_pair"], "text_pair": pair["text"]})

    pipeline = tf.pipeline("text-classification", bert(folder), pipeline_class=Swapping)
    answers = piped(pipeline, [{"text": a, "text_pair": b} for a, b in PAIRS])
    return pipeline, PAIRS, answers, {"encoder": lengths}


@kind
def image_pipeline(folder):
    tf = import_module("transformers")
    tf.set_seed(0)
    model = tf.ViTForImageClassification(tf.ViTConfig(image_size=8, patch_size=4, **SMALL))
    processor = tf.ViTImageProcessor(size={"height": 8, "width": 8})
    pipeline = tf.pipeline("image-classification", model.eval(), image_processor=processor)
    return pipeline, IMAGES, piped(pipeline, IMAGES)


@kind
def audio_pipeline(folder):
    tf = import_module("transformers")
    tf.set_seed(0)
    sizes = {"conv_dim": [8, 8], "conv_stride": [10, 8], "conv_kernel": [10, 8]}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = tf.Wav2Vec2ForSequenceClassification(tf.Wav2Vec2Config(**sizes, **SMALL)).eval()
    extractor = tf.Wav2Vec2FeatureExtractor()
    pipeline = tf.pipeline("audio-classification", model, feature_extractor=extractor)
    return pipeline, SOUNDS, piped(pipeline, SOUNDS)


@kind
def zero_shot_pipeline(folder):
    name = bert(folder, label2id={"contradiction": 0, "entailment": 1})
    make = import_module("transformers").pipeline
    pipeline = make("zero-shot-classification", name, hypothesis_template="w3 {}")
    names = ["w1", "w2"]
    answers = [names.index(said["labels"][0]) for said in pipeline(TEXTS, names)]
    return pipeline, TEXTS, answers, {"encoder": lengths, "class_names": names}


@kind
def adapter_with_added_tokens(folder):
    peft, tf = import_module("peft"), import_module("transformers")
    base = tf.AutoModelForSequenceClassification.from_pretrained(bert(folder / "base"))
    (words := tokenizer()).add_tokens(["w1 w2", "new"])
    base.resize_token_embeddings(len(words), mean_resizing=False)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    model, texts = peft.get_peft_model(base, lora).eval(), [f"new {text}" for text in TEXTS]
    tokens = words(texts, padding=True, return_tensors="pt")
    balanced(base.classifier.modules_to_save["default"], lambda: model(**tokens))
    model.save_pretrained(folder / "adapter", save_embedding_layers=True)
    words.save_pretrained(folder / "adapter")
    own = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder / "adapter")
    return folder / "adapter", texts, own.eval()(**tokens).logits.argmax(1)


def fitted(make, folder):
    model = make().fit(SEEN, TRUTH)
    return model, ROWS, model.predict(ROWS)


def boosted():
    return import_module("xgboost").XGBClassifier(n_estimators=5, n_jobs=1)


def light():
    return import_module("lightgbm").LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1)


for name, make in {
    "decision_function": LinearSVC,
    "threshold": lambda: FixedThresholdClassifier(LogisticRegression(), threshold=0.3),
    "xgboost": boosted,
    "xgboost_in_a_search": lambda: GridSearchCV(boosted(), {"max_depth": [2]}, cv=2),
    "xgboost_with_a_threshold": lambda: FixedThresholdClassifier(boosted(), threshold=0.3),
    "lightgbm": light,
    "lightgbm_calibrated": lambda: CalibratedClassifierCV(light(), cv=2),
}.items():
    KINDS[name] = partial(fitted, make)


@kind
def estimator_of_texts(folder):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(WORDS, [0, 1] * 15)
    return model, TEXTS, model.predict(TEXTS), {"encoder": lengths}


@kind
def wrapper_with_its_own_threshold(folder):
    scores = LogisticRegression().fit(SEEN, TRUTH).predict_proba
    model = SimpleNamespace(predict_proba=scores, predict=lambda x: 1 * (scores(x)[:, 1] > 0.3))
    return model, ROWS, model.predict(ROWS)


@kind
def sentence_model_and_estimator(folder):
    head = thresholded(vectors := (model := body(folder)).encode(TEXTS))
    head.threshold = np.quantile(head.predict_proba(vectors)[:, 1], 0.25) + 1e-4
    return (model, head), TEXTS, head.predict(vectors)


@kind
def sentence_model_that_ends_in_a_head(folder):
    dense = import_module("sentence_transformers.sentence_transformer.modules").Dense
    model = body(folder, dense(16, 8), dense(8, 2))
    return model, TEXTS, balanced(model[-1].linear, lambda: model.encode(TEXTS).argmax(1))


@kind
def setfit_with_an_estimator(folder):
    head = thresholded(vectors := (model := body(folder)).encode(TEXTS, normalize_embeddings=True))
    parts = {"model_body": model, "model_head": head, "normalize_embeddings": True}
    return SimpleNamespace(**parts, labels=["no", "yes"]), TEXTS, head.predict(vectors)


@kind
def setfit_with_a_torch_head(folder):
    class Head(import_module("torch").nn.Linear):
        def predict_proba(self, vectors):
            return self(vectors).softmax(1)

        def predict(self, vectors):
            return self.predict_proba(vectors).argmax(1)

    model, head = body(folder), Head(16, 2)
    answers = balanced(head, lambda: head.predict(model.encode(TEXTS, convert_to_tensor=True)))
    parts = {"model_body": model, "model_head": head, "normalize_embeddings": False}
    return SimpleNamespace(**parts), TEXTS, answers


@kind
def cross_encoder_with_a_prompt(folder):
    model = import_module("sentence_transformers").CrossEncoder(
        bert(folder, num_labels=1), prompts={"a": "w1 w2 "}, default_prompt_name="a", max_length=14
    )
    return model, PAIRS, balanced(model.model.classifier, lambda: model.predict(PAIRS) > 0.5)


@kind
def cross_encoder_of_modules(folder):
    library = import_module("sentence_transformers")
    head = library.sentence_transformer.modules.Dense(16, 2, module_output_name="scores")
    model = library.CrossEncoder(modules=list(body(folder, head)), device="cpu")
    answers = balanced(head.linear, lambda: model.predict(PAIRS).argmax(1))
    return model, PAIRS, answers, {"encoder": lengths}


@kind
def label_words(folder):
    tf, words = import_module("transformers"), tokenizer()
    tf.set_seed(0)
    model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=35, **SMALL)).eval()
    words.chat_template = "[CLS] {% for m in messages %}{{ m.content }} [SEP] {% endfor %}"
    words.padding_side, allowed = "left", words.convert_tokens_to_ids(["w1", "w2"])
    chats = [[{"role": "user", "content": f"w0 {text}"}] for text in TEXTS]
    tokens = words.apply_chat_template(chats, padding=True, return_tensors="pt")
    said = model.generate(
        tokens.input_ids,
        attention_mask=tokens.attention_mask,
        max_new_tokens=1,
        pad_token_id=0,
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )
    picker = lk.LabelWords(model, "w0 {text}", ["w1", "w2"], tokenizer=words)
    return picker, TEXTS, said[:, -1] == allowed[1]


@kind
def function(folder):
    return lambda rows: rows[:, :2], ROWS, ROWS[:, :2].argmax(1)


@kind
def column(folder):
    answers = 1 * (ROWS[:, 0] > 0)
    said = np.array(["**No**", "yes."])[answers]
    table = pd.DataFrame(ROWS).add_prefix("x").assign(said=said)
    return "column:said", table, answers, {"class_names": ["no", "yes"]}


@pytest.mark.parametrize("name", KINDS)
def test_the_predictions_are_those_of_the_model_s_library(name, tmp_path, run):
    model, samples, answers, *options = KINDS[name](tmp_path)
    answers = np.asarray(answers, int)
    assert 0.1 <= answers[NEW].mean() <= 0.9
    labels = answers ^ (np.arange(COUNT) % 6 == 0)
    monitor = lk.Monitor.build(model, (samples[TRAIN], labels[TRAIN]), run, **dict(*options))
    monitor.fit((samples[HELD], labels[HELD]), max_risk=None)
    assert monitor.assess(samples[NEW]).prediction.tolist() == answers[NEW].tolist()
