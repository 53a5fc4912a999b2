"""Every kind of input gets over HTTP the verdict that it gets in Python."""

import base64
import io
import json

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import layerknn as lk
from layerknn.server import inputs as reading
from tests import toy_tasks as toys
from tests.server import tickets
from tests.server.conftest import until

pytestmark = pytest.mark.filterwarnings("ignore::layerknn.core.errors.Notice")
COUNT, NEW = 160, slice(150, None)
RANDOM = np.random.default_rng(0)
Y = np.arange(COUNT) % 2
X = (RANDOM.normal(size=(COUNT, 4)) + Y[:, None]).round(3)
PIXELS = (RANDOM.integers(150, size=(COUNT, 4, 4, 3)) + 15 * Y[:, None, None, None]).astype("u1")


@pytest.fixture
def same(serve, tmp_path):
    """Builds a run, and compares the server's results for `sent` with the monitor's for `new`."""

    def same(model, data, new, sent, bad=(), **options):
        monitor = lk.Monitor.from_labelled(
            model, data, tmp_path / "run", max_risk=0.4, k=5, really_unseen=True, **options
        )
        expected, client = monitor.assess(new), serve(monitor)
        results = client.assess([*bad, *sent])
        for result in results[: len(bad)]:
            assert result["error"] and not result["accepted"], result
        doubts = [x.get("answer_error_probability", x) for x in results[len(bad) :]]
        assert doubts == pytest.approx(expected.answer_error_probability.tolist(), abs=1e-5)
        named = [x | {"id": at} for at, x in enumerate(sent)]
        assert client.assess(named) == client.assess(named[::-1])[::-1]
        return client, monitor

    return same


def coded(save):
    save(buffer := io.BytesIO())
    return base64.b64encode(buffer.getvalue()).decode()


def png(pixels):
    return coded(lambda file: Image.fromarray(pixels).save(file, "PNG"))


def test_an_array_under_any_name(same):
    model = LogisticRegression().fit(X[:50].astype("f4"), Y[:50])
    sent = [{name: row} for name, row in zip(["x", "features"] * 5, X[NEW].tolist(), strict=True)]
    bad = [{"x": x} for x in ([1, 2], [[1], [1, 2]], ["a"] * 4, [1, None, 1, 1], [1e39] * 4, 3, [])]
    same(model, (X[:150].astype("f4"), Y[:150]), X[NEW].astype("f4"), sent, [*bad, {"a": 1}])


def test_a_networks_named_arrays_and_whole_numbers(same):
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 2)

        def forward(self, tokens, extra):
            return self.head(torch.relu(self.table(tokens).mean(1) + extra))

    data = {"tokens": RANDOM.integers(9, size=(COUNT, 3)), "extra": X.round().astype("f4")}
    sent = [{x: y[row].astype(int).tolist() for x, y in data.items()} for row in range(150, COUNT)]
    train = {x: y[:150] for x, y in data.items()} | {"labels": Y[:150]}
    bad = [sent[0] | {"tokens": [1, 2, 99]}, {"tokens": [1, 2, 3]}]
    same(Network().eval(), train, {x: y[NEW] for x, y in data.items()}, sent, bad)


@pytest.mark.parametrize("from_file", [False, True])
def test_rows_of_a_table_by_the_runs_types(same, tmp_path, from_file):
    table = pd.DataFrame({"size": X[:, 0], "time": (10 * X[:, 1]).astype(int)})
    table["zip"] = np.where(X[:, 2] > 0.5, "01234", "56789")
    columns = make_column_transformer((OneHotEncoder(), ["zip"]), remainder=SimpleImputer())
    model = make_pipeline(columns, LogisticRegression()).fit(table[:50], Y[:50])
    table[:150].assign(label=Y[:150]).to_csv(tmp_path / "train.csv", index=False)
    data = lk.Files(tmp_path / "train.csv") if from_file else (table[:150], Y[:150])
    sent = [dict(reversed(x.items())) | {"note": [1]} for x in table[NEW].to_dict("records")]
    sent[1]["time"], sent[2]["size"] = None, str(sent[2]["size"])
    odd = [{"size": "big"}, {"size": [1]}, {"zip": 1234}, {"zip": "99999"}, {"zip": "\ud800"}]
    bad = [{"size": 1}, *(sent[0] | x for x in odd)]
    client, _ = same(model, data, table[NEW].assign(time=[x["time"] for x in sent]), sent, bad)
    assert '"big" in column "size" is not a number' in client.assess(bad[1:2])[0]["error"]


def test_pairs_of_texts(same):
    (first, labels), second = tickets.labelled(COUNT, 0), tickets.labelled(COUNT, 1)[0]

    def joined(function):
        return lambda pairs: function([f"{a} {a} {b}" for a, b in pairs])

    train = {"text": first[:150], "text_pair": second[:150], "labels": labels[:150]}
    new = {"text": first[NEW], "text_pair": second[NEW]}
    sent = pd.DataFrame(new).to_dict("records")
    options = {"encoder": joined(tickets.vectors), "class_names": tickets.NAMES}
    same(joined(tickets.scores), train, new, sent, [{"text": "alone"}], **options)


def test_the_answers_of_both_models_in_columns(same):
    texts, labels = tickets.labelled(COUNT, 0)
    answers = [tickets.NAMES[x] for x in tickets.scores(texts).argmax(1)]
    table = pd.DataFrame({"text": texts, "first": answers, "second": labels, "label": labels})
    new = table[NEW].drop(columns="label")
    sent = new.to_dict("records")
    bad = [{"text": "invoice"}, sent[0] | {"first": 0.5}, sent[0] | {"first": {}}]
    same("column:first", table[:150], new, sent, bad, encoder=tickets.vectors, ask="column:second")


def test_a_text_that_names_a_file_stays_a_text(serve, monitor, tmp_path):
    Image.fromarray(PIXELS[0]).save(path := tmp_path / "private.png")
    assert not serve(monitor).assess([{"text": str(path)}])[0]["accepted"]
    queue = monitor.queue()
    assert queue["text"].tolist() == [str(path)] and "path" not in queue


@pytest.mark.parametrize("as_files", [False, True])
def test_images_come_as_base64_and_never_by_name(same, tmp_path, monkeypatch, as_files):
    def vectors(images):
        assert all(isinstance(x, str) for x in images) == as_files
        pixels = [np.asarray(Image.open(x) if as_files else x) for x in images]
        return np.array([x.mean(axis=0).ravel()[:6] for x in pixels])

    def model(images):
        return (vectors(images).mean(axis=1) - 82)[:, None] * [0, 0.2]

    images = list(map(Image.fromarray, PIXELS))
    images[0].save(path := tmp_path / "private.png")
    for at in range(COUNT * as_files):
        images[at].save(name := str(tmp_path / f"{at}.png"))
        images[at] = name
    sent = [{"image": png(x)} for x in PIXELS[NEW]]
    sent[0]["image"] = f"data:image/png;base64,{sent[0]['image']}\n"
    monkeypatch.setattr(reading, "MOST_PIXELS", 100)
    odd = str(path), path.as_uri(), "AAAA", png(PIXELS[0])[:60], png(np.zeros((11, 11), "u1")), 3
    bad = [{"text": str(path)}, {"path": str(path)}, *({"image": x} for x in odd)]
    _, monitor = same(model, (images[:150], Y[:150]), images[NEW], sent, bad, encoder=vectors)
    assert monitor.journal_info()["records"] == 20


def test_sounds_come_as_base64(same, monkeypatch):
    def vectors(sounds):
        return np.array([[abs(x["array"]).mean(), x["array"][:9].std()] for x in sounds])

    waves = (RANDOM.normal(size=(COUNT, 40)) * (0.1 + 0.02 * Y[:, None])).astype("f4")
    sounds = [{"array": wave, "sampling_rate": 8000} for wave in waves]
    sent = [
        {"audio": coded(lambda file, x=x: soundfile.write(file, x, 8000, "FLOAT", format="WAV"))}
        for x in waves[NEW]
    ]
    model = lambda sounds: (vectors(sounds)[:, :1] - 0.09) * [0, 100]  # noqa: E731
    monkeypatch.setattr(reading, "MOST_SOUND_VALUES", 50)
    long = coded(lambda file: soundfile.write(file, waves[:2].T, 8000, format="WAV"))
    bad = [{"audio": "AAAA"}, {"audio": long}]
    same(model, (sounds[:150], Y[:150]), sounds[NEW], sent, bad, encoder=vectors)


@pytest.mark.parametrize("task", ["tags", "entities"])
def test_labels_of_several_parts_go_by_name_with_the_doubtful_parts(serve, tmp_path, inbox, task):
    make, model, options = toys.sentences, toys.find_names, {}
    if task == "tags":
        make, model = toys.tickets, toys.tag_model(*toys.tickets(200))
        options = {"class_names": list(toys.TAGS)}
    monitor = lk.Monitor.build(model, make(150, 0), tmp_path / "run", encoder=toys.bag, **options)
    monitor.fit(make(300, 1), max_risk=0.2, answer="corrected")
    (texts, labels), client = make(30, 2), serve(monitor, webhook=inbox.url)
    expected, labels = monitor.assess(texts), json.loads(json.dumps(labels))
    inputs = [{"id": at, "text": text} for at, text in enumerate([*texts, "\0"])]
    *results, odd = client.assess(inputs)
    assert odd["error"] and odd["answer"] is None and client.assess(inputs[:-1]) == results
    assert json.dumps([x["answer"] for x in results]) == json.dumps([*expected.to_frame().answer])
    doubtful = expected.parts().query("error_probability >= 0.02")
    listed = [(x["id"], y["label"], y["in_answer"]) for x in results for y in x["parts"]]
    assert listed and sorted(listed) == sorted(doubtful[["label", "answer"]].itertuples(name=None))
    late = [{"id": at, "label": label} for at, label in enumerate(labels)]
    queued = set(monitor.queue().index) - {odd["record"]}
    assert client.post("/v1/outcomes", json={"outcomes": late}).json()["new"] == 30
    stored = [client.get(f"/v1/records/{x['record']}").json()["label"] for x in results]
    assert list(map(sorted, stored)) == list(map(sorted, labels))
    until(lambda: len(inbox.of_type("item.answered")) == len(queued))
    assert {x["data"]["record"]: x["data"]["label"] for x in inbox.of_type("item.answered")} == {
        number: stored[number - 1] for number in queued
    }
    assert client.get("/v1/status").json()["inputs"] == 31
