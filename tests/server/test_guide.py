"""Runs the shell commands of docs/serving.md from top to bottom, on this machine alone."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack

import pytest

from tests.server.conftest import MODEL, PATIENT, ROOT, environment, until

PAGE = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
COMMANDS = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)).replace("\\\n", "")
MAIN = "from layerknn.cli import main; main()"
PROGRAM = shlex.join([sys.executable, "-c", MAIN])
SERVER = shlex.join([sys.executable, "-c", f"{PATIENT}\n{MAIN}"])


@pytest.mark.slow
def test_the_guide_leads_from_pip_to_curl_and_on_to_postgresql(run, postgres, inbox, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    commands = COMMANDS
    for theirs, ours in {
        "8077": str(port),
        "0.0.0.0": "127.0.0.1",
        "runs/tickets": str(run),
        "your-password": postgres.password,
        "postgresql://layerknn@db/tickets": postgres.journal().replace(f":{postgres.password}", ""),
        "https://hooks.example.com/layerknn": inbox.url,
        "curl localhost": "curl --fail --silent 127.0.0.1",
    }.items():
        assert theirs in commands
        commands = commands.replace(theirs, ours)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    variables, said = environment(LAYERKNN_API_TOKEN=""), {}
    shell = {"cwd": tmp_path, "env": variables, "text": True, "stdout": subprocess.PIPE}

    def do(line):
        return subprocess.run(["bash", "-c", line], check=True, **shell).stdout

    with ExitStack() as running:
        for line in commands.splitlines():
            words, line = shlex.split(line, comments=True), re.sub("^layerknn", PROGRAM, line)
            if words[0] == "pip":
                assert set(words[2].strip(".[]").split(",")) <= extras.keys()
            elif words[0] == "export":
                name = words[1].partition("=")[0]
                variables[name] = do(f"{line}\nprintenv {name}").strip()
            elif words[:3] == ["layerknn", "serve", os.fspath(run)]:
                command = [
                    "bash",
                    "-c",
                    f"exec {line.replace(PROGRAM, SERVER)} {shlex.join(MODEL)}",
                ]
                server = running.enter_context(subprocess.Popen(command, **shell))
                running.callback(server.terminate)
                assert server.stdout.readline() == f"http://127.0.0.1:{port}\n"
            else:
                if "--copy-to" in words:
                    running.close()
                said[words[3].partition("/")[2] if words[0] == "curl" else words[1]] = do(line)
        # The first server's record has come along, and a label for it is announced.
        assess, label = (x for x in commands.splitlines() if "--json" in x)
        assert do(assess) == said["v1/assess"]
        do(assess.replace("1042", "1043").replace("I was charged twice", "parcel code fee"))
        do(label.replace("1042", "1043"))
        until(lambda: inbox.taken)
    example = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.S)[1])["results"][0]
    assert json.loads(said["v1/assess"])["results"][0].keys() == example.keys()
    assert json.loads(said["v1/records/1"])["label"] == "billing"
    assert said["readyz"] == "ok" and f":{port}/?token=" in said["link"]
    assert "LayerknnDrift" in (tmp_path / "layerknn-rules.yml").read_text()
    for name in re.findall(r"`(layerknn_\w+)`", PAGE):
        assert f"# HELP {name} " in said["metrics"]
    exec(re.search(r"```python\n(import base64.*?)```", PAGE, re.S)[1], names := {})
    (_, headers, body), secret = inbox.attempts[0], variables["LAYERKNN_API_TOKEN"].encode()
    assert [names["is_genuine"](headers, x, secret) for x in (body, body + b" ")] == [True, False]
