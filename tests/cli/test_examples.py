"""The worked examples' scripts, on tiny models, followed by their commands."""

import pandas as pd
import pytest
import torch

import layerknn as lk
from benchmarks.shared import datasets, models
from examples import banking77_minilm, cifar10_timm, mnist_onnx


def test_a_timm_model_gets_a_head_that_fits_its_class_folders(cli, files, digits, tmp_path):
    import timm

    torch.manual_seed(0)
    cifar10_timm.copy_subset(files, tmp_path, train=8, test=4)
    cifar10_timm.save_with_head(timm.create_model("test_resnet"), tmp_path)
    facts = cli.json(
        "build", f"timm:{tmp_path / 'model'}", tmp_path / "train", "--out", tmp_path / "run"
    )
    assert (facts["samples"], facts["class_names"]) == (24, digits.names)
    heldout, test = (
        {path.name for path in (tmp_path / x).glob("*/*")} for x in ("heldout", "test")
    )
    assert len(heldout | test) == 24


def test_the_questions_are_split_for_a_saved_text_model(cli, save_text_model, tmp_path):
    texts, labels = (
        pd.array(["good film", "bad film"] * 10).to_numpy(str),
        torch.arange(20).numpy() % 2,
    )
    data = datasets.Data("reviews", texts, labels, texts, labels, ("POSITIVE", "NEGATIVE"))
    banking77_minilm.save(*save_text_model(tmp_path / "source"), data, tmp_path)
    run = tmp_path / "run"
    cli(
        "build",
        tmp_path / "model",
        tmp_path / "test.csv",
        "--label-column",
        "category",
        "--out",
        run,
    )
    repository = lk.Repository.open(run)
    assert list(repository.labels) == [int(name) % 2 for name in repository.ids]
    assert {*pd.read_csv(tmp_path / "heldout.csv").id, *map(int, repository.ids)} == set(range(20))


@pytest.mark.filterwarnings("ignore")
def test_an_exported_cnn_judges_an_image_as_it_does_its_array(cli, digits, tmp_path):
    pixels = digits.pixels[:, None].repeat(2, axis=2).repeat(2, axis=3)
    parts = pixels[:40], digits.labels[:40], pixels[40:80], digits.labels[40:80]
    mnist_onnx.save(
        models.paper_cnn(1, 16, 3).eval(), datasets.Data("digits", *parts, ()), tmp_path
    )
    cli("build", tmp_path / "cnn.onnx", tmp_path / "train.npz", "--out", tmp_path / "run")
    cli("fit", tmp_path / "run", tmp_path / "heldout.npz")
    arrays, images = (
        sorted(row["ood_score"] for row in cli.json("assess", tmp_path / "run", tmp_path / data))
        for data in ("test.npz", "new")
    )
    assert images == pytest.approx(arrays, abs=1e-3)
