"""An input's segment and time follow it into the journal, whatever form the data has."""

import datetime as dt
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from layerknn.cli import main
from layerknn.data import side_data, times
from layerknn.journal import segments
from layerknn.monitor import pipeline

FEATURES = list("abc")
NOON = dt.datetime(2025, 3, 14, 12, tzinfo=dt.UTC).timestamp()


def table(count, seed):
    random = np.random.default_rng(seed)
    kinds = random.integers(3, size=count)
    values = (2.5 * np.eye(3)[kinds] + random.normal(size=(count, 3))).round(3)
    return pd.DataFrame(values, columns=FEATURES), kinds


def strict(rows):
    """Takes exactly three columns of numbers, and gives NaN for a row that starts with 88."""
    rows = np.asarray(rows, float).reshape(len(rows), 3)
    return np.where(rows[:, :1] == 88, np.nan, rows)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on arrays, which does not know the names of its features."""
    path = tmp_path_factory.mktemp("side") / "run"
    (x, y), (held, truth) = table(100, 0), table(300, 1)
    lk.Monitor.build(strict, (x.to_numpy(), y), path).fit((held.to_numpy(), truth), max_risk=0.2)
    return path


@pytest.fixture
def monitor(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "BLOCK_ROWS", 8)
    return lk.Monitor.open(folder, strict, batch_size=4, journal=tmp_path / "journal.sqlite")


@pytest.fixture
def berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        yield
    time.tzset()


def recorded(monitor):
    journal = monitor._state.journal
    verdicts = journal.records().verdicts
    with journal.database.reading() as connection:
        names = segments.names(connection)
        column = [x for (x,) in connection.execute("SELECT time FROM records ORDER BY number")]
    assert column == verdicts["time"].tolist()
    return SimpleNamespace(segments=[names[x] for x in verdicts["segment"]], times=column)


def with_side_data(count=21):
    frame = table(count, 2)[0]
    frame.loc[5, "a"] = 88
    frame.insert(1, "customer", [[None, "acme", "NA", "7"][x % 4] for x in range(count)])
    return frame.assign(created=pd.to_datetime(NOON - 3_600 * np.arange(count), unit="s", utc=True))


def saved(frame, path):
    if path.suffix == ".npz":
        customers, created = frame["customer"].fillna("").to_numpy(str), frame["created"]
        seconds = [x.timestamp() for x in created]
        np.savez(path, x=frame[FEATURES].to_numpy(), customer=customers, created=seconds)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True, date_format="iso")
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
    return lk.Files(path)


def dictionary(frame):
    return {"x": frame[FEATURES].to_numpy(), **frame[["customer", "created"]].to_dict("list")}


class Rows:
    def __init__(self, frame):
        self.columns = dictionary(frame)

    def __len__(self):
        return len(self.columns["x"])

    def __getitem__(self, row):
        return {name: column[row] for name, column in self.columns.items()}


FORMS = {
    "frame": lambda x, _: x,
    "index": lambda x, _: x.set_index("created"),
    "arrow": lambda x, _: pa.Table.from_pandas(x),
    "dictionary": lambda x, _: dictionary(x),
    "records": lambda x, _: x.to_dict("records"),
    "frames": lambda x, _: (x[i : i + 6] for i in range(0, len(x), 6)),
    "dictionaries": lambda x, _: [dictionary(x[i : i + 6]) for i in range(0, len(x), 6)],
    "dataset": lambda x, _: Rows(x),
    **{
        suffix: lambda x, folder, suffix=suffix: saved(x, folder / f"new.{suffix}")
        for suffix in ("csv", "jsonl", "parquet", "npz")
    },
}


@pytest.mark.filterwarnings("ignore:The run has no names for its features")
@pytest.mark.parametrize("form", FORMS)
def test_columns_follow_their_inputs_and_are_no_features(monitor, tmp_path, form):
    frame = with_side_data()
    data = FORMS[form](frame, tmp_path)
    result = monitor.assess(data, record=True, segment="customer", time="created")
    plain = monitor.assess(frame[FEATURES].to_numpy())
    np.testing.assert_allclose(result.error_probability, plain.error_probability)
    assert np.flatnonzero(result.problem != "").tolist() == [5]
    found = recorded(monitor)
    assert found.segments == frame["customer"].fillna("").tolist()
    assert found.times == (NOON - 3_600 * np.arange(21)).tolist()


def test_arrays_and_single_values_serve_too(monitor):
    x, began = table(10, 2)[0].to_numpy(), time.time()
    names = [7, "7", 7.0, np.int8(7), " 7.0", None, np.nan, pd.NA, "", "007"]
    moments = np.array([NOON] * 9 + [np.nan])
    list(monitor.stream(iter([x[:3], x[3:]]), record=True, segment=names, time=moments))
    monitor.assess(x[:2], record=True, segment="acme", time="2025-03-14T12:00Z")
    found = recorded(monitor)
    assert found.segments == ["7"] * 5 + [""] * 4 + ["007", "acme", "acme"]
    assert began <= found.times.pop(9) <= time.time()
    assert found.times == [NOON] * 11


def test_a_column_that_the_model_was_trained_on_stays_a_feature(tmp_path):
    (x, y), held = table(100, 0), table(300, 1)
    monitor = lk.Monitor.build(LogisticRegression().fit(x, y), (x, y), tmp_path / "run").fit(held)
    new = x[:3].assign(b=[1, 2, 1])
    for data in (new, saved(new, tmp_path / "new.csv")):
        result = monitor.assess(data, record=True, segment="b")
        np.testing.assert_array_equal(result.confidence, monitor.assess(new).confidence)
    assert recorded(monitor).segments == ["1", "2", "1"] * 2


def test_the_same_id_in_two_segments_is_two_inputs(monitor):
    data = {"x": table(1, 2)[0].to_numpy(), "id": ["ticket-1"]}
    numbers = [monitor.assess(data, record=True, segment=x).records[0] for x in "pqp"]
    assert numbers == [1, 2, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"segment": "custmer"}, 'no column "custmer".*"customer"'),
        ({"segment": ["a"] * 20}, "20 values, but there are 21 inputs"),
        ({"segment": ["a"] * 20 + ["a" * 201]}, "Input 20: .* over 200 characters"),
        ({"segment": [["a", "b"]] * 21}, "Input 0: a segment is one name"),
        ({"segment": {"a": 1}}, "not as a dict"),
        ({"time": "when"}, '"when" is no date.*columns "a", "customer"'),
        ({"time": [NOON] * 20 + [time.time() + 10**6]}, "Input 20: .* in the future"),
        ({"time": "customer"}, 'column "customer", input 1: the time "acme"'),
    ],
)
def test_bad_side_data_is_refused_before_anything_is_recorded(monitor, given, message):
    frame = with_side_data()
    for data in (frame, [frame[:7], frame[7:14], frame[14:]]):
        with pytest.raises(lk.Error, match=message):
            monitor.assess(data, record=True, **given)
    assert not recorded(monitor).times


def test_a_stream_says_how_far_it_was_recorded(monitor):
    frame = with_side_data().drop(columns="customer").astype({"created": object})
    frame.loc[19, "created"] = "soon"
    with pytest.raises(lk.Error, match=r'first 8 inputs were recorded.*input 19: the time "soon"'):
        monitor.assess(iter([frame[:8], frame[8:]]), record=True, time="created")
    with pytest.raises(lk.Error, match='Only some of these batches have the column "created"'):
        monitor.assess(iter([frame[:8], frame[FEATURES]]), time="created")


def test_the_number_of_segments_is_limited(monitor, monkeypatch):
    x = table(12, 2)[0].to_numpy()
    monkeypatch.setattr(segments, "MAX_SEGMENTS", 15)
    monitor.assess(x, record=True, segment=np.arange(12))
    with pytest.raises(lk.Error, match="would then have 16 segments, and the limit is 15"):
        monitor.assess(x, record=True, segment=np.arange(4, 16))
    assert len(recorded(monitor).segments) == 12
    monkeypatch.setattr(side_data, "MAX_SEGMENTS", 11)
    with pytest.raises(lk.Error, match="12 segments, and the limit is 11"):
        monitor.assess(x, segment=np.arange(12))


@pytest.mark.parametrize(
    "value",
    [
        dt.datetime(2025, 3, 14, 13),
        dt.datetime(2025, 3, 14, 7, tzinfo=dt.timezone(dt.timedelta(hours=-5))),
        pd.Timestamp("2025-03-14 13:00"),
        pd.Timestamp("2025-03-14 21:00", tz="Asia/Tokyo"),
        np.datetime64("2025-03-14T13:00", "ns"),
        NOON,
        int(NOON) * 1_000,
        f"{NOON:.0f}",
        " 2025-03-14 13:00 ",
        "2025-03-14T12:00:00.000Z",
        "2025-03-14 12:00:00 UTC",
        "2025-03-14 14:00:00 +0200",
        "2025/3/14 13:00",
        "14.03.2025, 13:00",
        "14/03/2025 13:00:00",
        "3/14/25 1:00 PM",
        "14/Mar/25 1:00\u202fpm",
        "March 14th, 2025 at 12:00 p.m. GMT",
        "Fri, 14 Mar 2025 14:00:00 GMT+2",
    ],
    ids=repr,
)
def test_times_as_users_have_them(berlin, value):
    assert times.seconds([value], str).tolist() == [NOON]


def test_a_date_is_its_local_midnight_and_other_rows_tell_the_order(berlin):
    fourth = dt.datetime(2025, 3, 4).timestamp()
    for first, other in [
        (dt.date(2025, 3, 4), None),
        (np.datetime64("2025-03-04"), np.datetime64("NaT")),
        ("20250304", ""),
        ("04.03.2025", pd.NaT),
        ("04/03/2025", "14/03/2025"),
        ("03/04/2025", "03/14/2025"),
    ]:
        assert times.seconds([first, other], str)[0] == fourth


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["2025-03-01", "03/04/2025"], "day or the month first"),
        (["14/03/2025", "03/04/2025", "03/14/2025"], "day or the month first"),
        ([None, "2025-02-30"], "does not exist"),
        ([None, "45730"], "spreadsheet counted days"),
        ([None, "1970-01-01"], "before 1973"),
        ([None, "14:30"], "no date"),
        ([None, "2025-03-14 12:00 EST"], "no date"),
        ([None, dt.timedelta(1)], "neither a date nor a time"),
    ],
)
def test_a_time_that_could_be_misread_names_its_row_and_the_cause(values, message):
    with pytest.raises(lk.Error, match=f"^1: .*{message}"):
        times.seconds(values, str)


def test_the_command_takes_columns_and_never_a_mistyped_one(tmp_path):
    frame, said = (
        with_side_data().drop(index=5),
        {"said": lambda x: x[FEATURES].to_numpy().argmax(axis=1)},
    )
    (x, y), (held, truth) = table(100, 0), table(300, 1)
    run, data, out = tmp_path / "run", tmp_path / "new.csv", tmp_path / "out.csv"
    monitor = lk.Monitor.build("column:said", (x.assign(**said), y), run)
    monitor.fit((held.assign(**said), truth))

    def assess(*flags):
        frame.assign(**said).to_csv(data, index=False)
        return CliRunner().invoke(main, list(map(str, ["assess", run, data, "--out", out, *flags])))

    assert 'no column "client"' in assess("--record", "--segment", "client").stderr
    assert "Nor is it one of the columns" in assess("--record", "--time", "opened").stderr
    assert "--time needs --record" in assess("--time", "created").stderr
    assert not recorded(monitor).times
    assert assess("--record", "--segment", "Customer", "--time", "created").exit_code == 0
    expected = frame["customer"].fillna("").tolist()
    assert pd.read_csv(out, dtype=str, na_filter=False)["segment"].tolist() == expected
    assert assess("--record", "--segment-name", "a", "--time", "2025-03-14T12:00Z").exit_code == 0
    found = recorded(monitor)
    assert found.segments == expected + ["a"] * 20
    assert found.times == [x.timestamp() for x in frame["created"]] + [NOON] * 20
    frame = frame.assign(created=["2025-03-14"] * 19 + ["03/04/2025"])
    refusal = assess("--record", "--time", "created").stderr
    assert 'new.csv, row 21, column "created"' in refusal
    assert len(recorded(monitor).times) == 40


def test_the_queue_and_the_reviews_show_segments(monitor):
    x = table(3, 2)[0].to_numpy()
    monitor.assess(x, record=True, spot_check=1)
    assert "segment" not in monitor.queue()
    monitor.assess(x, record=True, spot_check=1, segment=["acme", None, 7])
    assert monitor.queue()["segment"].sort_index().tolist() == [""] * 3 + ["acme", "", "7"]
    monitor.review([4], [0])
    assert monitor.reviews()["segment"].tolist() == ["acme"]


def test_the_command_takes_no_side_data_for_a_feature_of_a_run_on_arrays(monitor, tmp_path):
    data, journal = saved(with_side_data(), tmp_path / "new.csv").path, monitor._state.journal.path
    flags = ["--segment", "customer", "--time", "created", "--model", f"{__name__}:load"]
    arguments = ["assess", monitor.repository.path, data, "--record", "--journal", journal, *flags]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert recorded(monitor).segments[:4] == ["", "acme", "NA", "7"]


def load():
    return strict
