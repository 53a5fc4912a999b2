import numpy as np
import pandas as pd
import pytest
from PIL import Image

import layerknn as lk

TOPICS = {
    "fruit": ["apple", "banana", "cherry", "mango", "melon", "peach", "lemon", "grape", "plum"],
    "tools": ["hammer", "wrench", "chisel", "pliers", "drill", "spanner", "clamp", "file", "saw"],
}
ENCODER = """
import numpy as np

def encode(texts):
    fruit = [sum(word in {fruit} for word in text.split()) for text in texts]
    noise = [np.random.default_rng(list(text.encode())).normal(size=16) for text in texts]
    return np.column_stack([np.multiply(fruit, 8), np.abs(noise)])
"""


def sentences(count, seed):
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        topic = list(TOPICS)[number % 2]
        filler = ["".join(random.choice(list("bcdfghklmnprstvz"), 6)) for _ in range(4)]
        rows.append({"text": " ".join([*random.choice(TOPICS[topic], 2), *filler]), "label": topic})
    return pd.DataFrame(rows)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Texts in which 4 is mislabelled, 80 to 82 repeat 10, 20 and 31, and 50 is in the test set."""
    monkeypatch.chdir(tmp_path)
    train, test = sentences(80, 0), sentences(10, 1)
    train.loc[4, "label"] = "tools"
    train.loc[80] = train.loc[10]
    train.loc[81] = [train.text[20][:-1] + "x", "fruit"]
    train.loc[82] = [train.text[31], "fruit"]
    train.loc[60, "text"] = "=1+1 <script>alert(1)</script> apple plum"
    train.loc[83] = train.loc[60]
    test.loc[7, "text"] = train.text[50].upper() + "?"
    train.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    (tmp_path / "topics.py").write_text(ENCODER.format(fruit=TOPICS["fruit"]))
    return tmp_path


def test_every_kind_of_problem_is_found_in_texts(cli, folder):
    options = ["--encoder", "topics.py:encode", "--against", "test.csv", "--out", "found.csv"]
    counts = cli.json("clean", "train.csv", *options)
    frame = pd.read_csv("found.csv", keep_default_na=False, dtype={"leaks_into": str})
    assert frame["id"][:2].tolist() == [82, 31]
    frame = frame.set_index("id").sort_index()
    assert frame["problem"][frame["problem"] != ""].to_dict() == {
        4: "likely wrong label",
        **dict.fromkeys([10, 80, 60, 83], "exact duplicate"),
        **dict.fromkeys([20, 81], "near duplicate"),
        31: "conflicting labels; exact duplicate",
        82: "conflicting labels; likely wrong label; exact duplicate",
        50: "leak",
    }
    assert frame.loc[4, ["label", "suggested_label", "row"]].tolist() == ["tools", "fruit", 6]
    assert frame.loc[50, "leaks_into"] == "7"
    assert frame.loc[60, "text"].startswith("'=1+1")
    assert (counts["duplicate_groups"], counts["conflicting_groups"], counts["leaks"]) == (4, 1, 1)
    page = (folder / "found.html").read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert(1)" not in page
    assert not list(folder.glob(".layerknn-*"))


def test_data_without_labels_or_an_encoder_still_shows_its_duplicates(cli, folder):
    pd.read_csv("train.csv")[["text"]].to_csv("texts.csv", index=False)
    result = cli("clean", "texts.csv", "--out", "found.xlsx")
    assert "labels of texts.csv are not checked" in result.stderr
    groups = (
        pd.read_excel("found.xlsx", engine="calamine").groupby("duplicate_group")["id"].agg(sorted)
    )
    assert sorted(groups) == [[10, 80], [20, 81], [31, 82], [60, 83]]


def test_an_image_counts_by_its_pixels_whatever_its_format(cli, tmp_path):
    random = np.random.default_rng(0)
    for number in range(40):
        image = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)).resize((48, 48))
        path = tmp_path / "data" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        if number < 2:
            image.save(path.with_suffix([".bmp", ".jpg"][number]))
    result = cli("clean", tmp_path / "data", "--out", tmp_path / "found.csv")
    assert "Without --encoder" in result.stderr
    frame = pd.read_csv(tmp_path / "found.csv").dropna(subset="duplicate_group")
    problems = {path.rpartition("/")[2]: x for path, x in frame[["path", "problem"]].to_numpy()}
    assert sorted(problems) == ["0.bmp", "0.png", "1.jpg", "1.png"]
    assert "exact duplicate" in problems["0.bmp"]
    assert "near duplicate" in problems["1.jpg"]


def test_a_table_of_features_needs_no_encoder(cli, files, tmp_path):
    frame = pd.read_csv(files / "train.csv", dtype={"id": str})
    truth = frame.label[0]
    frame.loc[0, "label"] = next(name for name in frame.label if name != truth)
    frame.to_csv(tmp_path / "train.csv", index=False)
    frame[5:7].to_csv(tmp_path / "test.csv", index=False)
    out = tmp_path / "found.csv"
    cli("clean", tmp_path / "train.csv", "--against", tmp_path / "test.csv", "--out", out)
    found = pd.read_csv(out, dtype=str).set_index("id")
    assert found.loc["000", ["problem", "suggested_label"]].tolist() == [
        "likely wrong label",
        truth,
    ]
    assert found["leaks_into"].dropna().to_dict() == {"005": "005", "006": "006"}


def test_the_data_is_never_overwritten(cli, folder):
    before = (folder / "train.csv").read_bytes()
    assert "is the data itself" in cli.refusal("clean", "train.csv", "--out", "train.csv")
    assert (folder / "train.csv").read_bytes() == before


def test_data_of_another_kind_is_refused(cli, folder, files):
    arguments = ["train.csv", "--against", files / "test", "--out", "found.csv"]
    assert "text" in cli.refusal("clean", *arguments)
    assert not (folder / "found.csv").exists()


def test_python_finds_what_the_command_does(cli, folder):
    options = ["--encoder", "topics.py:encode", "--against", "test.csv", "--out", "found.csv"]
    counts = cli.json("clean", "train.csv", *options)
    pd.read_csv("train.csv").rename(columns={"text": "note"}).to_csv("notes.csv", index=False)
    data, before = lk.Files("notes.csv", text_column="note"), set(folder.iterdir())
    result = lk.clean(data, encoder="topics.py:encode", against="test.csv")
    assert result.counts.items() <= counts.items()
    assert result.table["id"].tolist() == pd.read_csv("found.csv")["id"].tolist()
    assert (result.report, set(folder.iterdir())) == (None, before)


def test_long_texts_are_duplicates_only_if_their_content_is(tmp_path):
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("aeioubdklmnst"), n)) for n in random.integers(2, 8, 900)]
    texts = [" ".join(random.choice(words, n)) for n in [25] * 80 + [150, 300, 600, 2_000] * 3]
    texts += [texts[0] + " ba", texts[-1].replace(words[0], "typo") + " The end."]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.warns(UserWarning, match="labels .* are not checked"):
        found = lk.clean(tmp_path / "a.csv").table
    assert sorted(found["id"][found["problem"] != ""]) == [0, 91, 92, 93]
