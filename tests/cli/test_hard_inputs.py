"""Ordinary data and models that are easy to read wrongly without a word."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from PIL import Image

import layerknn as lk
from layerknn.data.media import Depth, picture
from layerknn.data.settings import Settings
from layerknn.data.tables import writers
from layerknn.data.tables.formats import open_table
from layerknn.models import hub
from layerknn.models.tokens import give_padding

RAMP = np.linspace(0, 1, 64).reshape(8, 8)
PAIRS = {"first": ["good film", "bad", "very bad"], "second": ["very good", "film bad", "good"]}


def stored_outputs(folder):
    rows = lk.Repository.open(folder)
    return rows._vectors(list(rows._widths)[-1], range(len(rows)))


@pytest.mark.parametrize(("bits", "kind"), [(12, "u2"), (8, "u2"), (8, "i4"), (20, "i4")])
def test_an_image_that_contradicts_its_stated_depth_is_pointed_out(tmp_path, bits, kind):
    Image.fromarray((RAMP * (2**bits - 1)).astype(kind)).save(tmp_path / "a.tif")
    sample, usual, stated = tmp_path / "a.tif", Depth(), Depth(bits)
    picture(sample, usual)
    expect, kind = (pytest.raises, lk.Error) if bits > 16 else (pytest.warns, UserWarning)
    with expect(kind, match=f"{bits} bits"):
        usual.check()
    np.testing.assert_allclose(np.asarray(picture(sample, stated))[..., 0], RAMP * 255, atol=1)


def test_the_run_remembers_the_depth(cli, files, digits, tmp_path):
    for index in range(12):
        folder = tmp_path / "scans" / digits.names[digits.labels[index]]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(digits.pixels[index].astype("u2") * 16).save(folder / f"{index:03}.png")
    build = ["build", files / "linear.onnx", tmp_path / "scans", "--out"]
    assert "only 12 bits, and are dark. See --bit-depth" in cli(*build, tmp_path / "dark").stderr
    assert "bits" not in cli(*build, tmp_path / "run", "--bit-depth", 12).stderr
    cli("fit", tmp_path / "run", files / "heldout", "-k", 3)
    for row in cli.json("assess", tmp_path / "run", tmp_path / "scans"):
        expected = digits.confidence[int(row["id"][-7:-4])]
        assert row["confidence"] == pytest.approx(expected, abs=1e-4)


def test_a_format_that_pillow_lacks_does_not_hide_later_ones(tmp_path, monkeypatch):
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF")
    Image.new("L", (2, 2), 7).save(tmp_path / "a.pgm")
    assert (np.asarray(picture(tmp_path / "a.pgm")) == 7).all()


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["text", "Text Pair"], []),
        (["premise", "claim"], ["--text-column", "premise", "--text-pair-column", "claim"]),
    ],
)
def test_pairs_of_texts_are_tokenised_as_pairs(cli, save_text_model, tmp_path, names, options):
    model, tokenizer = save_text_model(tmp_path / "model")
    frame = pd.DataFrame(PAIRS).set_axis(names, axis=1).assign(label="positive")
    frame.to_csv(tmp_path / "a.csv", index=False)
    cli("build", tmp_path / "model", tmp_path / "a.csv", "--out", tmp_path / "run", *options)
    expected = model(**tokenizer(*PAIRS.values(), padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(stored_outputs(tmp_path / "run"), expected.detach(), atol=1e-5)
    frame.drop(columns=names[1]).to_csv(tmp_path / "b.csv", index=False)
    assert "--text-pair-column" in cli.refusal("fit", tmp_path / "run", tmp_path / "b.csv")


def test_a_likely_second_text_is_not_dropped_in_silence(cli, save_text_model, tmp_path):
    save_text_model(tmp_path / "model")
    frame = pd.DataFrame(PAIRS).set_axis(["sentence1", "sentence2"], axis=1).assign(label=0)
    frame.to_csv(tmp_path / "a.csv", index=False)
    arguments = [tmp_path / "a.csv", "--text-column", "sentence1", "--out", tmp_path / "run"]
    assert '"sentence2" is not used' in cli("build", tmp_path / "model", *arguments).stderr


def test_an_adapter_folder_is_a_model(cli, save_text_model, tmp_path):
    import peft
    import transformers

    _, tokenizer = save_text_model(tmp_path / "base", head="")
    kind = transformers.AutoModelForSequenceClassification
    base = kind.from_pretrained(str(tmp_path / "base"), num_labels=3)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.eval().save_pretrained(tmp_path / "tuned")
    pd.DataFrame({"text": PAIRS["first"], "label": [0, 1, 2]}).to_csv(tmp_path / "a.csv")
    cli("build", tmp_path / "tuned", tmp_path / "a.csv", "--out", tmp_path / "run")
    expected = model(**tokenizer(PAIRS["first"], padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(stored_outputs(tmp_path / "run"), expected.detach(), atol=1e-5)

    base = kind.from_pretrained(str(tmp_path / "base"))
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained(tmp_path / "headless")
    assert "not a trained classifier" in cli.refusal("layers", tmp_path / "headless")


def test_a_token_classifier_lists_its_hidden_states(cli, save_text_model, tmp_path):
    save_text_model(tmp_path / "model", head="ForTokenClassification")
    assert "hidden.1" in cli("layers", tmp_path / "model").stdout


def test_reserved_positions_shorten_the_longest_text(save_text_model, tmp_path):
    save_text_model(tmp_path / "model", "roberta")
    with pytest.warns(UserWarning, match="cut to 14 tokens"):
        monitor = lk.Monitor.build(
            tmp_path / "model", (["film " * 30, "bad"], [0, 1]), tmp_path / "a"
        )
    assert len(monitor.repository) == 2


def test_the_padding_id_goes_where_a_model_of_two_parts_reads_it(save_text_model, tmp_path):
    import transformers

    _, tokenizer = save_text_model(tmp_path / "model", "gpt2")
    native = torch.nn.Linear(1, 1)
    native.config = transformers.Gemma3Config(text_config={"pad_token_id": None})
    give_padding(tokenizer, native)
    assert native.config.text_config.pad_token_id == tokenizer.eos_token_id


def test_a_linked_onnx_file_keeps_its_name_and_its_tokenizer(cli, files, tmp_path):
    (tmp_path / "0a1b").write_bytes((files / "linear.onnx").read_bytes())
    link = tmp_path / "snapshot" / "onnx" / "model.onnx"
    link.parent.mkdir(parents=True)
    link.symlink_to(tmp_path / "0a1b")
    built = cli.json("build", link, files / "train.csv", "--out", tmp_path / "run")
    assert built["settings"]["model"] == str(link)
    (tmp_path / "snapshot" / "tokenizer_config.json").touch()
    assert hub.preprocessor_beside(link, str(link)) == str(tmp_path / "snapshot")


def test_a_timm_model_loads_under_its_hugging_face_name(cli, files, digits, tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    model = timm.create_model("test_resnet", num_classes=3).eval()
    config = {"label_names": digits.names}
    save_for_hf(model, tmp_path / "model", model_config=config, safe_serialization=True)
    saved = json.loads((tmp_path / "model/config.json").read_text())
    del saved["model_args"]  # As on the hub.
    (tmp_path / "model/config.json").write_text(json.dumps(saved))
    image = min((files / "train").glob("*/*.png"))
    pd.DataFrame({"image": [image] * 2, "label": "eight"}).to_csv(tmp_path / "a.csv")
    cli("build", tmp_path / "model", tmp_path / "a.csv", "--out", tmp_path / "run")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.open(image).convert("RGB"))[None]).detach()
    np.testing.assert_allclose(stored_outputs(tmp_path / "run")[:1], expected, atol=1e-5)


def test_the_model_and_the_search_have_a_device_each(cli, run, files):
    cli("assess", run, files / "test.csv", "--device", "mps")
    assert "mps" in cli.refusal("assess", run, files / "test.csv", "--search-device", "mps")


def test_settings_read_back_as_they_were_stored(tmp_path):
    for settings in (Settings(), Settings(bit_depth=12, input_kind="audio", mean=[0.5])):
        stored = json.loads(json.dumps(settings.to_metadata()))
        assert Settings.from_metadata(stored, tmp_path) == settings


def test_too_long_an_id_is_refused_with_its_row(cli, files, tmp_path):
    frame = pd.read_csv(files / "train.csv", dtype=str)
    frame.loc[100, "id"] = "x" * 1025
    frame.to_csv(tmp_path / "a.csv", index=False)
    arguments = [files / "linear.onnx", tmp_path / "a.csv", "--out", tmp_path / "run"]
    assert "row 102: the id" in cli.refusal("build", *arguments)


@pytest.mark.parametrize("name", ["a\\[2].parquet", "a*[1]?.parquet", "b\\c/d*.parquet"])
def test_a_parquet_file_may_have_any_name(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    writers.write([pd.DataFrame({"id": [7]})], path)
    assert [list(cells) for _, cells in open_table(path, [["id"]])] == [["7"]]


def test_no_character_ends_a_csv_file(tmp_path):
    ids = ["a", *map(chr, range(1, 9)), "\x1a", "z"]
    (tmp_path / "a.csv").write_text("id,label\n" + "".join(f"{x},1\n" for x in ids))
    assert [cells[0] for _, cells in open_table(tmp_path / "a.csv", [["id"]])] == ids


def test_texts_stay_texts_in_a_workbook(tmp_path):
    typed = ["=1+1", "{=A1}", "007", "https://example.org", "<r>a</r>"]
    frame = pd.DataFrame({"text": typed, "id": 10**17 + 1, "score": np.nan, "set": [[1]] * 5})
    writers.write([frame], tmp_path / "a.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == list(frame)
    assert [(row[0].value, row[0].data_type) for row in rows] == [(x, "s") for x in typed]
    assert [cell.value for cell in rows[0][1:]] == [str(10**17 + 1), None, "[1]"]


def test_a_sheet_to_fill_in_offers_its_choices_and_reads_back_without_a_word(tmp_path, recwarn):
    frame = pd.DataFrame({"id": ["é"], "label": ""})
    for name in ("a.xlsx", "a.csv"):
        writers.write([frame], tmp_path / name, {"label": ["label", "=b"]})
        table = open_table(tmp_path / name, [["label"]])
        assert [list(cells) for _, cells in table] == [["é", ""]]
    assert not recwarn
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbfid,label")
    book = openpyxl.load_workbook(tmp_path / "a.xlsx")
    [rule] = book.active.data_validations.dataValidation
    sheet, cells = rule.formula1.split("!")
    assert [row[0].value for row in book[sheet][cells]] == ["label", "=b"]


def test_a_model_without_a_head_is_named_before_its_labels(cli, files, tmp_path):
    code = "from torch import nn\nmodel = nn.Sequential(nn.Linear(64, 32), {})"
    for name, last in [("tokens", "nn.Unflatten(1, (4, 8))"), ("vector", "nn.ReLU()")]:
        (tmp_path / f"{name}.py").write_text(code.format(last))
        model = f"{tmp_path / name}.py:model"
        said = cli.refusal("build", model, files / "train.csv", "--out", tmp_path / "run")
        assert "no classification head" in said


@pytest.mark.filterwarnings("ignore")
def test_warnings_are_shown_though_the_models_code_turns_them_off(cli, files, tmp_path):
    code = "import warnings, torch\nwarnings.simplefilter('ignore')\nmodel = torch.nn.Linear(64, 3)"
    (tmp_path / "quiet.py").write_text(code)
    for index, model in enumerate([f"{tmp_path / 'quiet.py'}:model", files / "linear.onnx"]):
        built = cli("build", model, files / "train.csv", "--out", tmp_path / str(index))
        assert "in sorted order" in built.stderr


def test_a_missing_value_is_an_empty_cell(tmp_path):
    frame = pd.DataFrame([{"id": 1, "plan": "nan", "age": 2.5}, {"id": 2}])
    writers.write([frame], tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text("utf-8-sig") == "id,plan,age\n1,nan,2.5\n2,,\n"
