"""Tiny models and data for several labels and for entities. Only `token_classifier` needs torch."""

import re
import zlib

import numpy as np

TAGS = {
    "billing": "invoice charge refund payment fee price",
    "login": "password account locked reset email code",
    "shipping": "parcel delivery late courier address track",
    "urgent": "now today quickly asap immediately hurry",
}
FILLERS = "please we met saw the a near with and then called about from".split()  # noqa: SIM905
NAMES = {
    "LOC": ["Paris", "New York", "Zürich", "Oslo", "Lima", "Jordan", "Florence", "Accra"],
    "PER": ["Anna Berg", "Bob", "Zoë", "Ravi", "Chen", "Jordan", "Florence", "Ines"],
}
WORD_TAGS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]


def tickets(count, seed=0):
    """Texts, and for each the names of its tags. Some have none, and some words mislead."""
    random = np.random.default_rng(seed)
    every = " ".join(TAGS.values()).split()
    texts, labels = [], []
    for index in range(count):
        tags = [name for name in TAGS if random.random() < 0.35]
        words = [word for name in tags for word in random.choice(TAGS[name].split(), 3)]
        words += [*random.choice(every, 2), *random.choice(FILLERS, 2), f"n{seed}x{index}"]
        texts.append(" ".join(random.permutation(words)))
        labels.append(tags)
    return texts, labels


def flags(labels):
    """Lists of tags as rows of zeros and ones."""
    return np.array([[name in tags for name in TAGS] for tags in labels], int)


def tag_model(texts, labels):
    """TF-IDF with a logistic regression for each tag, in the order of `TAGS`."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline

    model = make_pipeline(TfidfVectorizer(), OneVsRestClassifier(LogisticRegression(C=5)))
    return model.fit(texts, flags(labels))


def bag(texts):
    """An encoder, for both tasks: the counts of hashed words."""
    vectors = np.zeros((len(texts), 96), np.float32)
    for row, text in zip(vectors, texts, strict=True):
        for word in re.findall(r"\w+|\S", text):
            row[zlib.crc32(word.encode()) % 96] += 1
    return vectors


def sentences(count, seed=0):
    """Texts, and for each its `(start, end, type)`. A place follows "in", and a person "dear"."""
    random = np.random.default_rng(seed)
    texts, labels = [], []
    for index in range(count):
        text, spans = " ".join(random.choice(FILLERS, 2)), []
        for kind in random.choice(list(NAMES), random.integers(3)).tolist():
            name = str(random.choice(NAMES[kind]))
            text += " in " if kind == "LOC" else " dear "
            spans.append((len(text), len(text) + len(name), kind))
            text += f"{name}{random.choice(['', ','])} {random.choice(FILLERS)}"
        texts.append(f"{text} n{seed}x{index}.")
        labels.append(spans)
    return texts, labels


def find_names(texts):
    """A model of entities. It misses "Accra" and "Ines", and takes every "Jordan" for a person."""
    known = {name: kind for kind, names in NAMES.items() for name in names[:-1]}
    known["Florence"] = "LOC"
    pattern = re.compile(rf"\b({'|'.join(known)})\b")
    return [[(*x.span(), known[x[0]], 0.9) for x in pattern.finditer(text)] for text in texts]


def tokenizer(kind="wordpiece", most=64):
    """A small `"wordpiece"`, `"bytes"` or `"sentencepiece"` tokenizer for the `sentences`."""
    import tokenizers
    from tokenizers import models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    letters = [*"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.,"]
    words = [*FILLERS, "in", "dear", "Paris", "New", "York", "Bob", "Jordan", "Flor", "Berg"]
    if kind == "wordpiece":
        pieces = dict.fromkeys([*special, *letters, *words, *(f"##{x}" for x in letters)])
        own = tokenizers.Tokenizer(models.WordPiece({x: i for i, x in enumerate(pieces)}))
        own.normalizer = normalizers.BertNormalizer(lowercase=False)
        own.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "bytes":
        pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠP", "Ġi", "Ġin"]
        merges = [("Ġ", "P"), ("Ġ", "i"), ("Ġi", "n")]
        own = tokenizers.Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges))
        own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        pieces = [*special, "▁", "東京", *letters, *(f"▁{word}" for word in words)]
        own = tokenizers.Tokenizer(models.Unigram([(x, -1.0) for x in pieces], 1))
        own.normalizer, own.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    own.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokens = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token"), special, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=own, model_max_length=most, **tokens)


def token_classifier(tags=WORD_TAGS, kind="wordpiece", most=64, seed=0):
    """A BERT with random weights, and its tokenizer."""
    import torch
    from transformers import BertConfig, BertForTokenClassification

    own = tokenizer(kind, most)
    config = BertConfig(
        vocab_size=len(own),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=most,
        initializer_range=0.5,
        id2label=dict(enumerate(tags)),
    )
    torch.manual_seed(seed)
    return BertForTokenClassification(config).eval(), own
