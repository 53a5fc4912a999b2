"""From a batch, through the stored format, to what is shown."""

import io

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import layerknn as lk
from layerknn.data import previews
from layerknn.data.batches import as_batch
from layerknn.data.previews import Previewer
from layerknn.web.gallery import Gallery

PHOTOS = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
# These reach neither black nor white, so their range does not tell how they were scaled.
MURKY = (PHOTOS * [0.5, 0.3, 0.1] + [90, 20, 40]).astype(np.uint8)


def shown(batch, model=None):
    made = Previewer(model)(as_batch(batch))
    gallery = Gallery(None, made)
    return [gallery.read(preview) for preview in made]


def normalised(mean, deviation):
    return lambda pixels: (
        torch.tensor((pixels / 255 - mean) / deviation).float().permute(0, 3, 1, 2)
    )


@pytest.mark.parametrize(
    ("pixels", "prepare"),
    [
        (MURKY, lambda pixels: pixels),
        (MURKY, lambda pixels: pixels.astype(np.float32)),
        (MURKY, normalised(0, 1)),
        (MURKY, normalised(0.5, 0.5)),
        (MURKY, normalised([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])),
        (MURKY, lambda pixels: pixels[..., ::-1] - [103.939, 116.779, 123.68]),
        (PHOTOS, normalised([0.49, 0.48, 0.45], [0.25, 0.2, 0.3])),
        (PHOTOS, normalised(0.5, 1)),
        (PHOTOS[..., :1], normalised(0.1307, 0.3081)),
        (PHOTOS[..., :1], lambda pixels: pixels[..., 0] / 16),
    ],
)
def test_images_get_their_true_colours_back(pixels, prepare):
    found = np.array([picture.pixels for picture in shown(prepare(pixels))])
    np.testing.assert_array_equal(found, pixels)


def test_previews_leave_the_batch_as_it_was():
    batch = torch.randn(2, 1, 8, 8)
    before = batch.clone()
    shown(batch)
    assert torch.equal(batch, before)


def test_a_dark_input_is_shown_on_the_scale_of_the_training_data(tmp_path):
    prepare, preview = normalised(0.4, 0.1), Previewer(None)
    repository = lk.Repository.create(tmp_path)
    with repository._transaction() as change:
        change.append({"x": np.ones((60, 1))}, [0] * 60, None, preview(as_batch(prepare(PHOTOS))))
    dark = preview(as_batch(prepare(MURKY[:1])))
    np.testing.assert_array_equal(Gallery(repository, dark).read(dark[0]).pixels, MURKY[0])


def test_a_large_image_is_stored_small_in_its_shape_and_colours():
    pixels = np.full((1, 300, 600, 3), (200, 30, 90), np.uint8)
    pixels[:, :, 300:] = 10, 120, 240
    for batch in (
        normalised([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(pixels),
        {"inputs": np.zeros((1, 2)), "image": [Image.fromarray(pixels[0])]},
    ):
        assert len(Previewer(None)(as_batch(batch))[0]) < 2000
        small = shown(batch)[0].pixels.astype(int)
        assert small.shape == (32, 64, 3)
        assert np.abs(small[16, [8, 56]] - pixels[0, 0, [0, -1]]).max() <= 3


def test_originals_may_be_paths_of_any_mode_or_missing(tmp_path):
    Image.fromarray(PHOTOS[0]).convert("RGBA").save(tmp_path / "a.png")
    Image.fromarray(PHOTOS[0, :, :, 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    paths = [tmp_path / "a.png", str(tmp_path / "deep.png"), tmp_path / "gone.png"]
    colour, deep, gone = shown({"inputs": np.zeros((3, 2)), "image": paths})
    np.testing.assert_array_equal(colour.pixels, PHOTOS[0])
    np.testing.assert_array_equal(deep.pixels, PHOTOS[0, :, :, :1])
    assert gone is None


def test_texts_and_feature_rows_keep_their_start():
    long, odd, empty = shown({"inputs": np.zeros((3, 2)), "text": ["é" * 900, "a\n\ud800", ""]})
    assert (long, odd, empty) == ("é" * 499 + "…", "a\n?", "")
    assert shown(torch.arange(200.0).reshape(2, 100).bfloat16())[1].tolist() == [*range(100, 164)]


def saved_bert(folder, with_tokenizer):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "my", "card", "'", "s", "lost"]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=4, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    if with_tokenizer:
        tokenizer.save_pretrained(folder)
    return transformers.BertForSequenceClassification.from_pretrained(folder), tokenizer


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_token_ids_are_read_with_the_models_own_tokenizer(tmp_path, with_tokenizer):
    model, tokenizer = saved_bert(tmp_path, with_tokenizer)
    found = shown(tokenizer(["my card's lost", "lost"], padding=True, return_tensors="pt"), model)
    if with_tokenizer:
        assert found == ["my card's lost", "lost"]
    else:
        assert found[1].tolist() == [2, 9, 3]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_recording_token_ids_loads_the_tokenizer_only_once(tmp_path, monkeypatch):
    model, _ = saved_bert(tmp_path, True)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(5, 10, (103, 12)))
    data = [({"input_ids": x}, x[:, 0] % 2) for x in tokens.split(50)]
    monitor = lk.Monitor.build(model, data[0], tmp_path / "run")
    load, loaded = transformers.AutoTokenizer.from_pretrained, []

    def counted(name, **options):
        loaded.append(name)
        return load(name, **options)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", counted)
    monitor.fit(data[1])
    for row in tokens[100:]:
        monitor.assess({"input_ids": row[None]}, record=True, spot_check=1)
    assert len(loaded) == 1


def test_the_stored_format_stays_readable():
    assert previews.of_text("hé") == b'{"version": 2, "kind": "text"}\nh\xc3\xa9'
    assert previews.read(b'{"version": 1, "kind": "numbers"}\n\0\0\xc0?').tolist() == [1.5]
    picture = previews.read(
        b'{"version": 1, "kind": "pixels", "shape": [1, 2, 1], "span": [[-1], [3]]}\n\0\xff'
    )
    assert (picture.pixels.tolist(), picture.span.tolist()) == ([[[0], [255]]], [[-1], [3]])


@pytest.mark.parametrize(
    ("preview", "cause"),
    [
        (b'{"version": 3, "kind": "video"}\n', "newer"),
        (b"\xff\x00", "damaged"),
        (b"[]\n", "damaged"),
        (b'{"version": 1, "kind": "pixels", "shape": [2, 2, 1]}\nabc', "damaged"),
        (b'{"version": 1, "kind": "jpeg", "shape": [2, 2, 1]}\nabcd', "damaged"),
        (
            b'{"version": 1, "kind": "pixels", "shape": [1, 1, 1], "span": [[NaN], [1]]}\na',
            "damaged",
        ),
    ],
)
def test_an_unreadable_preview_is_refused(preview, cause):
    with pytest.raises(lk.Error, match=cause):
        previews.read(preview)


@pytest.mark.parametrize(("size", "seconds"), [(previews.SMALL, 3), (previews.LARGE, 5)])
def test_a_sound_becomes_a_short_playable_clip(tmp_path, size, seconds):
    tone = 0.01 * np.sin(2 * np.pi * 440 * np.arange(5 * 44_100) / 44_100)
    soundfile.write(tmp_path / "a.flac", np.c_[tone, tone], 44_100)
    for given in ([tmp_path / "a.flac"], {"audio": [{"array": tone, "sampling_rate": 44_100}]}):
        (preview,) = Previewer(None)(as_batch(given), size)
        clip = previews.read(preview)
        values, rate = soundfile.read(io.BytesIO(clip.wav))
        assert (clip.seconds, len(values) / rate) == (5, seconds)
        assert abs(np.fft.rfft(values)).argmax() / seconds == 440
        assert values.max() > 0.9


def test_a_table_row_names_its_cells():
    frame = pd.DataFrame({"age": [31.5, None], "job": ["clerk", None]})
    assert shown(frame) == ["age: 31.5\njob: clerk", "age: (missing)\njob: (missing)"]
    assert shown(frame.to_dict("list")) == shown(frame)


def test_a_large_preview_keeps_more():
    batch = as_batch([Image.new("RGB", (800, 400), "red")])
    assert previews.read(Previewer(None)(batch, previews.LARGE)[0]).pixels.shape == (192, 384, 3)
    assert len(previews.read(Previewer(None)(as_batch(["a" * 2000]), previews.LARGE)[0])) == 2000
