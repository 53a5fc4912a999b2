import pytest
from PIL import EpsImagePlugin, Image

import layerknn as lk
from layerknn.data.batches import as_batch
from layerknn.data.previews import Previewer
from layerknn.data.records import Intake
from layerknn.data.settings import Settings


def test_a_preview_runs_no_program_for_a_file_of_another_format(tmp_path, monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: pytest.fail("It was run."))
    for name in ("PNG", "EPS"):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.png", name)
    made = Previewer(None)(as_batch([tmp_path / "PNG.png", tmp_path / "EPS.png"]))
    assert list(map(bool, made)) == [True, False]


@pytest.mark.parametrize("length", [300, 5_000])
def test_a_cell_that_is_too_long_for_a_path_is_refused_by_its_row(tmp_path, length):
    (tmp_path / "data.csv").write_text(f"image\n{'x' * length}\n")
    with pytest.raises(lk.Error, match="row 2: there is no image"):
        lk.Files(tmp_path / "data.csv")._read(Settings(), Intake(), False, 2)
