"""`build --task` and `--thresholds` reach the run."""

import numpy as np
import pandas as pd

import layerknn as lk
from tests import toy_tasks as toys


def test_a_run_remembers_its_task_and_thresholds(cli, tmp_path):
    texts, labels = toys.tickets(200)
    shares = toys.tag_model(*toys.tickets(80, 1)).predict_proba(texts)
    frame = pd.DataFrame(shares, columns=[f"p_{name}" for name in toys.TAGS])
    model = "columns:" + ",".join(frame)
    frame = frame.assign(text=texts, label=list(map(";".join, labels)))
    frame.to_csv(file := tmp_path / "tickets.csv", index=False)
    build = "build", model, file, "--encoder", "tests.toy_tasks:bag", "--out", tmp_path / "run"
    assert "--task entities" in cli.refusal(*build, "--task", "entities")
    assert "Write it like" in cli(*build, "--thresholds", "login=0.2,0.5", status=2).stderr
    cli(*build, "--unseen", "--task", "multilabel", "--thresholds", "login=0.2")
    result = lk.Monitor.open(tmp_path / "run", encoder=toys.bag).assess(frame)
    np.testing.assert_array_equal(result.prediction, shares >= [0.5, 0.2, 0.5, 0.5])
