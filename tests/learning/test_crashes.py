import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import layerknn as lk
from layerknn.learning.cursor import LearnCursor, stored_labels


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No threshold", "ignore:The guarantee", "ignore:.*of these")
def test_nothing_acknowledged_is_lost_or_doubled_when_processes_are_killed(run):
    here, path = Path(__file__).parent, run.repository.path
    paths = os.pathsep.join([str(here.parents[1]), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, here / "turmoil.py", path], env=environment, check=True)
    lines = [line.split() for line in path.with_name("acknowledged").read_text().splitlines()]
    assert not [" ".join(line) for line in lines if line[0] == "failed"]

    records = run.journal.records()
    ids = Counter(run.journal.ids(records["number"]).values())
    assert set(ids.values()) == {1}
    assert ids.keys() >= {name for line in lines if line[0] == "recorded" for name in line[1:]}
    assert set(Counter(name.rpartition("/")[0] for name in ids).values()) == {3}
    queued = records["number"][records["spot_check"] | ~records["accepted"]]
    assert run.journal.vectors(records["number"])[0].tolist() == queued.tolist()

    answers = run.reviews()["label"]
    decided = [tuple(map(int, line[1:])) for line in lines if line[0] == "decided"]
    assert len(decided) == len(dict(decided)) >= 100
    assert dict(decided).items() <= answers.to_dict().items()
    with run.journal.database.reading() as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("SELECT count(*) FROM decisions").fetchone() == (len(answers),)

    run.learn()
    lk.Repository.open(path).verify()
    rows = stored_labels(run.repository, LearnCursor.of(run.repository, run.journal.identity()))
    assert rows == answers.to_dict()
    assert len(run.repository) == 800 + 800 + len(rows)
