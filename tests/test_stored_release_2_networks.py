"""Runs of networks from commit 0b81c95 keep their vectors, digests and answers.

Never write the files in data/release-2 again: make new code read them.
"""

import hashlib
import json
from functools import partial

import pytest

import layerknn as lk
from tests import stored_release_2 as stored
from tests.stored_release_2 import CLASSES, Case

python = partial(stored.Python, "release_2_networks.py", options={"class_names": CLASSES})
command = partial(stored.Command, "release_2_networks.py")
BOTH = ("retrained", "rewired")
IMAGE_OPTIONS = "--image-size 6x8 --pixel-max 255 --mean 120,128,136 --std 60,64,68 --views mirror"
TEXT_OPTIONS = "--max-length 10 --text-column sentence --label-column tree --id-column key"

CASES = [
    Case("cli-image-options", command("cnn", "image_folders", options=IMAGE_OPTIONS), learnt=True),
    Case(
        "cli-image-pair",
        command("cnn_of_one_image", "image_paths", options="--metric manhattan"),
        python("cnn_of_a_batch()", "images"),
    ),
    Case(
        "cli-sound-pair",
        command("listener_of_one_sound", "sound_paths"),
        python("listener_of_a_batch()", "sounds"),
    ),
    Case(
        "cli-text-folder",
        command("bert_with_tokenizer", "sentences", options=TEXT_OPTIONS, saved=True),
        learnt=True,
    ),
    Case("cli-table-network", command("mlp", "numbers"), python("mlp()", "numbers")),
    Case(
        "cli-table-pair",
        command("mlp_with_scaler", "shuffled", options="--feature-columns height,girth,age,lean"),
    ),
    Case("python-array-network", python("mlp()", "arrays"), command("mlp", "numbers"), learnt=True),
    Case(
        "python-image-pair",
        python("cnn_of_a_batch()", "images"),
        command("cnn_of_one_image", "image_paths"),
        refuses=BOTH,
    ),
    Case(
        "python-text-pair",
        python("bert_with_tokenizer()", "texts", options={}),
        command("bert_with_tokenizer", "texts", saved=True),
        refuses=BOTH,
    ),
    Case(
        "python-sound-pair",
        python("listener_of_a_batch()", "sounds"),
        command("listener_of_one_sound", "sound_paths"),
        refuses=BOTH,
    ),
]
BY_NAME = {case.name: case for case in CASES}


class TestStoredRuns(stored.checks(CASES)):
    def test_a_remembered_folder_is_loaded_and_named_once_it_is_gone(self, inputs, tmp_path):
        case = BY_NAME["cli-text-folder"]
        run, data = case.unpacked(tmp_path), inputs.file("sentences", "test")

        def remember(folder):
            manifest = json.loads((run / "manifest.json").read_text("utf-8"))
            manifest["metadata"]["cli"]["model"] = str(folder)
            del manifest["checksum"]
            content = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
            manifest["checksum"] = hashlib.sha256(content.encode()).hexdigest()
            (run / "manifest.json").write_text(json.dumps(manifest), "utf-8")

        remember(tmp_path / "gone")
        with pytest.raises(lk.Error, match=r"gone.*--model"):
            stored.cli("assess", run, data)
        remember(case.way.spec(inputs, "same"))
        found = [row["error_probability"] for row in stored.cli("assess", run, data)]
        stored.assert_same(found, case.expected["answers"]["error_probability"])

    def test_remembered_code_is_named_but_not_imported(self, inputs, tmp_path):
        run = BY_NAME["cli-table-network"].unpacked(tmp_path)
        spec = f"--model {stored.MADE_IN}/release_2_networks.py:same.mlp"
        with pytest.raises(lk.Error, match=spec):
            stored.cli("assess", run, inputs.file("numbers", "test"))
