"""Bray-Curtis on the paper's unpooled layers of MNIST, beside the two ways to get it from faiss.

We search for every query. faiss compares every pair whatever the data, and would take hours, so it
is timed on an even sample of the queries and scaled up.
"""

from functools import partial

import numpy as np

import layerknn as lk
from benchmarks.paper import experiment
from benchmarks.shared import datasets, markdown, training
from benchmarks.speed.data import FOLDER, K, Setup, cached, evenly, values
from benchmarks.speed.peers import Flat, timed

SAMPLE = 16


def _workload(setup: Setup) -> tuple[lk.Repository, lk.Activations]:
    data = datasets.load("mnist", setup.data)
    model, layers = experiment.paper_model(data)
    options = {"layers": layers, "pool": "flatten"}
    rows = np.random.default_rng(0).permutation(len(data.train_labels))[: setup.stored]
    train = training.batches(data.train_inputs[rows], data.train_labels[rows], 32)
    build = partial(lk.Monitor.build, model, train, **options)
    path = cached(FOLDER / f"unpooled-{setup.stored}", build)
    test = training.batches(evenly({"": data.test_inputs}, setup.queries)[""], size=32)
    return lk.Repository.open(path), lk.capture(model, test, **options)


def report(setup: Setup) -> str:
    repository, queries = _workload(setup)
    search = partial(repository.search, k=K, threads=setup.threads)
    seconds, table = timed(partial(search, queries), setup.repeats)
    sample = evenly(queries, SAMPLE)
    found, theirs = search(sample), np.zeros(2)
    for number, layer in enumerate(repository.layers):
        peer = Flat(repository, layer)
        for way, method in enumerate((peer.search, peer.search_by_l1)):
            theirs[way] += timed(partial(method, sample[layer], K), setup.repeats)[0]
        peer.check(sample[layer], found.ids[:, number])
        del peer, method
    flat, by_l1 = theirs * len(table) / SAMPLE
    size = f"{len(table):,} × {len(repository):,} × {values(repository):,}"
    ratios = (f"{other / seconds:,.0f}×" for other in (flat, by_l1))
    header = ["Queries × rows × values", "Ours", "faiss", "Ratio", "Ratio to faiss L1"]
    return markdown.table(header, [[size, f"{seconds:.2f} s", f"{flat:,.0f} s", *ratios]])
