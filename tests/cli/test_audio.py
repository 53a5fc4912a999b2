import sys

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

import layerknn as lk

SPECTRUM = """
import numpy, torch
from torch import nn

def make():
    torch.manual_seed(0)
    spectrum = lambda wave, rate: abs(numpy.fft.rfft(wave, rate // 500))[:8].astype("f4")
    return nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 2)), spectrum
"""


def tone(pitch, seconds, rate=8_000):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)


@pytest.fixture
def sounds(tmp_path):
    """Class folders of tones that differ in length, rate, channels and format."""
    for index in range(12):
        folder = tmp_path / "sounds" / ("high", "low")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        rate = (8_000, 16_000, 44_100)[index % 3]
        wave = tone((2_000, 500)[index % 2] + index, 0.1 + index / 100, rate)
        ending = ("wav", "FLAC")[index % 4 // 2]
        soundfile.write(folder / f"{index:02}.{ending}", np.c_[(wave,) * (1 + index // 6)], rate)
    return tmp_path / "sounds"


@pytest.mark.usefixtures("one_data_set")
def test_a_hugging_face_model_hears_each_sound_at_its_own_rate(cli, sounds, tmp_path):
    import transformers

    config = transformers.Wav2Vec2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8,
        conv_dim=[4, 4], conv_stride=[5, 4], conv_kernel=[10, 4], num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=1, classifier_proj_size=4, initializer_range=0.5,
        id2label={0: "low", 1: "high"},
    )  # fmt: skip
    model = transformers.Wav2Vec2ForSequenceClassification(config).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor()
    for part in (model, extractor):
        part.save_pretrained(tmp_path / "model")
    cli("build", tmp_path / "model", sounds, "--out", tmp_path / "run")
    rows = lk.Repository.open(tmp_path / "run")
    assert rows.labels.tolist() == [1] * 6 + [0] * 6
    for name, index in (("high/04.wav", 4), ("low/11.FLAC", 11)):
        wave = tone((2_000, 500)[index % 2] + index, 0.1 + index / 100, 16_000)
        with torch.no_grad():
            expected = model(**extractor(wave, sampling_rate=16_000, return_tensors="pt")).logits
        found = rows._vectors(list(rows._widths)[-1], rows._positions([name]))
        np.testing.assert_allclose(found, expected, rtol=0.02, atol=0.02)
    assert cli.json("layers", tmp_path / "model")
    paths = [sounds / name for name in rows.ids]
    monitor = lk.Monitor.open(tmp_path / "run", (model, extractor)).fit((paths, rows.labels), k=3)
    assert monitor.assess(paths).table.distances[:, :, 0].max() < 1e-4


@pytest.mark.usefixtures("one_data_set")
def test_a_table_of_paths_gives_what_the_folder_gives(cli, sounds, tmp_path):
    (tmp_path / "m.py").write_text(SPECTRUM)
    model, run = f"{tmp_path / 'm.py'}:make", tmp_path / "run"
    paths = sorted(x.relative_to(tmp_path) for x in sounds.glob("*/*"))
    frame = pd.DataFrame({"path": paths, "label": [x.parent.name for x in paths]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    cli("build", model, tmp_path / "a.csv", "--out", run)
    cli("fit", run, sounds, "--model", model, "-k", 3)
    by_table, by_folder = (
        [row["confidence"] for row in cli.json("assess", run, data, "--model", model)]
        for data in (tmp_path / "a.csv", sounds)
    )
    assert by_table == by_folder
    assert len(set(by_table)) == 12


@pytest.mark.parametrize("content", [b"", b"RIFF1234WAVEjunk", "silent", "long"])
@pytest.mark.filterwarnings("ignore:The labels of")
def test_an_unreadable_file_is_named(tmp_path, content):
    path = tmp_path / "a.wav"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        soundfile.write(path, np.zeros(0 if content == "silent" else 6_010), 10)
    (tmp_path / "a.csv").write_text("audio\na.wav\n")
    with pytest.raises(lk.Error, match=r"row 2: Cannot read the audio file .*a\.wav"):
        lk.clean(tmp_path / "a.csv")


@pytest.mark.filterwarnings("ignore:The labels of")
def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    (tmp_path / "a.wav").touch()
    with pytest.raises(lk.Error, match=r"layerknn\[audio\]"):
        lk.clean(tmp_path / "a.wav")
