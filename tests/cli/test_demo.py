import html
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from http.cookiejar import CookieJar
from importlib import resources
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import layerknn as lk
from layerknn.cli import demo_data, main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = "|".join(main.commands)
MENTION = re.compile(rf"layerknn (?:{NAMES})\b(?: (?:RUN|/[\w./-]+|[\w-]+\.(?:csv|json)))*")


@pytest.fixture(scope="module")
def demo(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "run"
    result = cli("demo", "--out", folder)
    assert "Warning" not in result.stderr
    return SimpleNamespace(folder=folder, said=result.stdout)


@pytest.fixture
def copy(demo, tmp_path):
    return shutil.copytree(demo.folder, tmp_path / "run")


def truth(ids):
    return demo_data.NAMES[load_digits().target[np.asarray(ids, int)]]


def figures(pattern, text):
    found = re.findall(pattern, " ".join(text.split()))
    return [tuple(map(int, numbers)) for numbers in found]


@contextmanager
def serving(line):
    """Starts a line in a shell, on a free port. It gives the address, and what fetches pages."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = {"shell": True, "env": os.environ | {"PATH": path}, "text": True}
    with subprocess.Popen(f"exec env {line} --port 0", stdout=subprocess.PIPE, **shell) as server:
        try:
            handlers = (
                urllib.request.ProxyHandler({}),
                urllib.request.HTTPCookieProcessor(CookieJar()),
            )
            address = next(x.strip() for x in server.stdout if x.startswith("http"))
            yield address, urllib.request.build_opener(*handlers).open
        finally:
            server.terminate()


def test_a_new_class_is_held_back_named_and_learnt(demo):
    rows = re.findall(r"^ +\d((?: +\d+){4})$", demo.said, re.MULTILINE)
    inputs, accepted, wrong, seen = np.array([row.split() for row in rows], int).T
    assert len(rows) == 7 and (seen >= inputs - accepted).all()
    assert (wrong <= 0.05 * accepted).all()
    assert seen[2] > 25 > seen[[0, 1, 3, 4, 5]].max()
    held = figures(r'Of (\d+) inputs that show a "\w+", (\d+) are held back', demo.said)
    learnt = figures(r'Of (\d+) inputs that show a "four", (\d+) are accepted', demo.said)
    assert (len(held), len(learnt)) == (2, 1)
    assert all(part >= 0.8 * whole for whole, part in held + learnt)
    assert "simulated from the true labels" in demo.said

    run = lk.Run.open(demo.folder)
    status = run.status()
    assert (status.inputs, status.open_items) == (inputs.sum(), seen[-1])
    assert status.drift and len(status.unfamiliar) and len(run.reviews()) == seen[:-1].sum()
    assert str(demo.folder / "report.html") in demo.said.splitlines()
    assert "data:image/webp" in (demo.folder / "report.html").read_text(encoding="utf-8")


def test_a_second_demo_tells_the_same_story_in_a_new_folder(cli, demo, tmp_path, monkeypatch):
    (program := tmp_path / "layerknn").touch()
    monkeypatch.setattr(sys, "argv", [str(program)])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    story, _, rest = cli("demo").stdout.partition("This report")
    assert story == demo.said.partition("This report")[0]
    assert len(list(tmp_path.glob("layerknn-demo-*/digits/report.html"))) == 1
    assert f'export PATH={tmp_path}:"$PATH"' in rest.splitlines()


def test_a_folder_that_holds_anything_is_left_alone(cli, copy, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    before = {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}
    for place, named in ((tmp_path, "notes.txt"), (copy, "already holds"), (notes, "notes.txt")):
        assert named in cli.refusal("demo", "--out", place)
    assert before == {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}


def test_the_demos_commands_work_as_printed_and_teach_the_second_class(cli, demo, copy):
    lines = re.findall(
        r"^# .*\n(.*)$", demo.said.replace(str(demo.folder), str(copy)), re.MULTILINE
    )
    printed = {}
    for line in lines:
        name, *arguments = shlex.split(line.partition("layerknn ")[2])
        if name == "review":
            with serving(f"{line} --no-browser") as (address, fetch):
                printed[name] = fetch(address).read().decode()
            queue = (run := lk.Run.open(copy)).queue()
            run.review(queue.index, truth(queue["id"]))
        elif name == "serve":
            token = line.split()[0].partition("=")[2]
            body = json.dumps({"inputs": [{"x": (load_digits().images[0] / 16).tolist()}]})
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            with serving(line) as (address, fetch):
                request = urllib.request.Request(f"{address}/v1/assess", body.encode(), headers)
                printed[name] = json.load(fetch(request))["results"][0]["answer"]
        else:
            result = cli(name, *arguments, status=3 if name == "status" else 0)
            printed[name] = result.stdout
            assert "Warning" not in result.stderr, line
        if name == "learn":
            assert "Undid" in cli(name, *arguments, "--undo").stdout
            cli(name, *arguments)
    assert printed.keys() >= {"status", "learn", "report", "assess", "audit", "info"}
    assert "layerknn review" in printed["review"] and printed["serve"] == "zero"
    verdicts = pd.read_csv(io.StringIO(printed["assess"]))
    sixes = verdicts[truth(verdicts["id"]) == "six"]
    assert (sixes["accepted"] & (sixes["answer_name"] == "six")).mean() > 0.8


def test_the_commands_of_the_status_and_the_pages_work(cli, copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [cli("status", copy, "--out", "status.html", status=3).stdout]
    pages = [Path("status.html"), copy / "report.html"]
    pages += [x for x in (resources.files("layerknn.web") / "page").iterdir() if x.suffix == ".js"]
    texts += [html.unescape(page.read_text("utf-8")) for page in pages]
    found = {x.replace("RUN", str(copy)) for text in texts for x in MENTION.findall(text)}

    # What the pages' buttons download.
    data = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', pages[1].read_text("utf-8"))[1])
    entry, run = data["queue"][0], lk.Run.open(copy)
    decision = {"id": entry["id"], "prediction": run.repository.class_names[entry["class"]]}
    decision |= {"confidence": entry["softmax"], "label": "four"}
    decision |= {"check": f"{data['detector']}/{entry['ood']}"}
    pd.DataFrame([decision]).to_csv("decisions.csv", index=False)
    Path("corrections.csv").write_text(f"id,label\n{run.repository.ids[0]},four\n")
    step = {"kind": "answer", "records": [int(run.queue().index[0])], "label": 0}
    step |= {"key": "first", "holder": "tab", "reviewer": "Ada"}
    unsent = {"layerknn_steps": [step], "journal": run._state.journal.identity()}
    Path("unsent-answers.json").write_text(json.dumps(unsent))

    # The test above starts the app. A page may name a command without its run, or ask for a file.
    found -= {"layerknn review", f"layerknn review {copy}"}
    labelled = copy / "labelled.npz"
    more = {"calibrate": ["--max-risk", 0.1, labelled], "report": [labelled, "--out", "new.html"]}
    assert {x.split()[1] for x in found} >= {"audit", "calibrate", "learn", "relabel", "review"}
    for number, line in enumerate(sorted(found)):
        _, name, *arguments = line.split()
        own = shutil.copytree(copy, tmp_path / str(number))
        assert arguments[:1] in ([], [str(copy)])
        words = name, own, *arguments[1:], *more.get(name, ())
        assert cli(*words, status=3 if name == "status" else 0).stdout
