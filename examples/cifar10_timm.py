"""Fits a CIFAR-10 head on a pretrained timm model, and saves it for the command line.

    python -m examples.cifar10_timm CIFAR10 --out cifar
    layerknn build timm:cifar/model cifar/train --out cifar/run
    layerknn fit cifar/run cifar/heldout --max-risk 0.1
    layerknn evaluate cifar/run cifar/test
    layerknn assess cifar/run cifar/test --out cifar/verdicts.csv
    layerknn report cifar/run cifar/test --out cifar/report.html

CIFAR10 holds train/CLASS/ and test/CLASS/ folders of images. The script draws 5,000 training, 1,500
held-out and 1,500 test images, and fits a linear head on an ImageNet ResNet-18 at 64×64 pixels. The
saved model brings its transform and class names, so `build` needs no options.
"""

import argparse
import random
import shutil
from pathlib import Path
from typing import Any

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

SIDE = 64


def copy_subset(source: Path, out: Path, train: int, test: int) -> None:
    """Fills train/, heldout/ and test/ with that many images per class, chosen at random."""
    parts = {
        "train": ("train", slice(train)),
        "heldout": ("test", slice(test)),
        "test": ("test", slice(test, 2 * test)),
    }
    for part, (split, rows) in parts.items():
        for folder in filter(Path.is_dir, (source / split).iterdir()):
            images = sorted(folder.glob("[!.]*"))
            random.Random(0).shuffle(images)
            (out / part / folder.name).mkdir(parents=True)
            for image in images[rows]:
                shutil.copy(image, out / part / folder.name)


@torch.no_grad()
def save_with_head(model: Any, out: Path) -> None:
    """Fits a linear head on out/train, and saves the model with its input size and class names."""
    model.pretrained_cfg |= {"input_size": (3, SIDE, SIDE), "crop_pct": 1.0}
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    data = ImageFolder(out / "train", transform)
    model.eval().reset_classifier(0)
    features = torch.cat([model(images) for images, _ in DataLoader(data, 64)])
    head = LogisticRegression(C=0.02, max_iter=1000).fit(features.numpy(), data.targets)
    model.reset_classifier(len(data.classes))
    weights = {"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)}
    model.get_classifier().load_state_dict(weights)
    names = {"label_names": data.classes}
    timm.models.save_for_hf(model, out / "model", model_config=names, safe_serialization=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, metavar="CIFAR10")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--train", type=int, default=500, help="training images per class")
    parser.add_argument("--test", type=int, default=150, help="held-out and test images per class")
    arguments = parser.parse_args()
    copy_subset(arguments.folders, arguments.out, arguments.train, arguments.test)
    save_with_head(timm.create_model("resnet18.a1_in1k", pretrained=True), arguments.out)


if __name__ == "__main__":
    main()
