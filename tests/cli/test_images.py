import numpy as np
import onnx
import pytest
from PIL import Image

import layerknn as lk
from layerknn.data import records
from layerknn.data.media import picture

GREYS = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


def pixels(path):
    return np.asarray(picture(path))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16", "CMYK"])
def test_every_colour_mode_gives_the_same_pixels(tmp_path, mode):
    image = (
        Image.fromarray(GREYS.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(GREYS).convert(mode)
    )
    path = tmp_path / ("a.tif" if mode == "CMYK" else "a.png")
    image.save(path)
    np.testing.assert_array_equal(pixels(path), np.dstack([GREYS] * 3))


def test_an_image_is_turned_upright_and_shown_on_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREYS)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(pixels(tmp_path / "turned.png")[..., 0], GREYS)
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert (pixels(tmp_path / "clear.png") == 255).all()


def test_a_broken_or_huge_image_is_named(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    Image.fromarray(GREYS).save(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(lk.Error, match=r"a\.png.*exceeds limit"):
        pixels(path)
    monkeypatch.undo()
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(lk.Error, match=r"Cannot read the image .*a\.png"):
        pixels(path)


def test_a_folder_gives_its_images_and_names_what_else_it_holds(tmp_path):
    litter = ["cat/.DS_Store", "cat/._a.JPG", "dog/Thumbs.db", "__MACOSX/cat/a.jpg"]
    for name in ["dog/2024/b.png", "cat/a.JPG", "cat/notes.txt", *litter]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match='left out "cat/notes.txt",'):
        found = [(sample.id, sample.label) for sample in records.read_folder(tmp_path, True).read()]
    assert found == [("cat/a.JPG", "cat"), ("dog/2024/b.png", "dog")]


def test_an_image_outside_the_class_folders_has_no_label(tmp_path):
    (tmp_path / "a.png").touch()
    assert records.read_folder(tmp_path, None).first().label is None
    with pytest.raises(lk.Error, match=r"a\.png.* no class folder"):
        records.read_folder(tmp_path, True)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 8, 8), (8, 8, 3), (8, 8), (64,), "bytes"])
def test_images_take_the_layout_that_the_model_declares(
    cli, files, digits, save_onnx, tmp_path, shape
):
    form = ((8, 8, 1), onnx.TensorProto.UINT8) if shape == "bytes" else (shape,)
    cli("build", save_onnx(tmp_path / "m.onnx", *form), files / "train", "--out", tmp_path / "run")
    repository = lk.Repository.open(tmp_path / "run")
    rows = [int(name[-7:-4]) for name in repository.ids]
    np.testing.assert_allclose(
        repository._vectors("hidden", range(45)), digits.inputs[rows], atol=1e-6
    )
    np.testing.assert_array_equal(repository.labels, digits.labels[rows])


def test_the_run_remembers_size_and_scaling_for_folders_and_tables(cli, files, digits, tmp_path):
    run, options = tmp_path / "run", ["--pixel-max", 255, "--mean", 10, "--std", 200]
    cli("build", files / "linear.onnx", files / "train", "--out", run, *options)
    cli("fit", run, files / "heldout")
    (tmp_path / "new").mkdir()
    Image.new("RGB", (30, 20), (110, 110, 110)).save(tmp_path / "new/grey.PNG")
    (tmp_path / "new.csv").write_text("File Name\nnew\\grey.PNG\n")
    expected = np.exp(digits.weights.sum(axis=1) * (110 - 10) / 200 + digits.bias)
    for data, name in (("new", "grey.PNG"), ("new/grey.PNG", "grey.PNG"), ("new.csv", 0)):
        [row] = cli.json("assess", run, tmp_path / data)
        assert row["id"] == name
        assert row["confidence"] == pytest.approx(expected.max() / expected.sum(), rel=1e-4)
    assert "Warning" not in cli("assess", run, tmp_path / "new", *options).stderr
    assert "built without this --std" in cli("assess", run, tmp_path / "new", "--std", 9).stderr
    assert "greyscale" in cli.refusal("assess", run, tmp_path / "new", "--mean", "1,2,3")
    (tmp_path / "new.csv").write_text("image\nnew/grey.PNG\nnew/gone.png\n")
    _, gone = cli.json("assess", run, tmp_path / "new.csv")
    assert 'row 3: there is no image "new/gone.png"' in gone["problem"]
