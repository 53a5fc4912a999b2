"""The token classifiers of the benchmarks: a small one that is fine-tuned here, and a stock one."""

import hashlib
import json
from pathlib import Path

import torch
from transformers import AutoModelForTokenClassification

from benchmarks.shared import datasets, models, training
from benchmarks.tasks.corpora import Corpus

STOCK = "dslim/bert-base-NER"
# The stock model has the four types of CoNLL-2003.
STOCK_TYPES = {
    "person": "PER",
    "location": "LOC",
    "corporation": "ORG",
    "group": "ORG",
    "product": "MISC",
    "creative-work": "MISC",
}
_IGNORED = -100


def small(corpus: Corpus) -> Path:
    """The folder of a MiniLM that is fine-tuned on `corpus`. Only the first call trains it."""
    digest = hashlib.sha256(json.dumps(corpus.pair).encode()).hexdigest()[:10]
    if (folder := datasets.CACHE / "models" / f"tagger-{digest}").exists():
        return folder
    torch.manual_seed(0)
    tags = ["O", *(f"{place}-{name}" for name in corpus.names for place in "BI")]
    model = AutoModelForTokenClassification.from_pretrained(
        models.MINILM, id2label=dict(enumerate(tags)), label2id={y: x for x, y in enumerate(tags)}
    ).train()
    tokenize = training.tokenizer()

    def loss(rows: torch.Tensor) -> torch.Tensor:
        part = corpus[rows.tolist()]
        batch = tokenize(part.texts, padding=True, return_offsets_mapping=True, return_tensors="pt")
        targets = _targets(batch.pop("offset_mapping"), part, tags)
        return model(**batch, labels=targets).loss

    training.fine_tune(model, corpus.texts, loss, batch=16)
    for saved in (model, tokenize):
        saved.save_pretrained(folder.with_suffix(".part"))
    return folder.with_suffix(".part").replace(folder)


def _targets(offsets: torch.Tensor, corpus: Corpus, tags: list[str]) -> torch.Tensor:
    """Each token's tag. Special tokens and padding have none."""
    starts, ends = offsets.unbind(2)
    targets = torch.zeros_like(starts)
    for row, spans in enumerate(corpus.labels):
        for start, end, name in spans:
            inside = (starts[row] >= start) & (ends[row] <= end)
            targets[row, inside] = tags.index(f"B-{name}") + (starts[row, inside] > start)
    return targets.masked_fill(ends == 0, _IGNORED)
