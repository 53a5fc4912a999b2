"""Who may reach the app, tried on a server that the test starts itself."""

import re
import socket
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest
import uvicorn

import layerknn as lk
from layerknn.web import guard, routes, serving
from layerknn.web.serving import serve_review

ANSWER = {"kind": "answer", "key": "k", "label": 0, "holder": "tab", "reviewer": "Ada"}


def test_every_route_needs_the_token(server):
    assert server.client.get("/").status_code == 200
    assert len(routes.router.routes) > 5
    for route in routes.router.routes:
        for token in ("", "wrong"):
            headers, method = {"X-Layerknn-Token": token}, next(iter(route.methods))
            response = server.client.request(
                method, f"{route.path}?token={token}é", headers=headers
            )
            assert (response.status_code, "token" in response.text) == (401, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "proxy.test", "Origin": "https://proxy.test"}, 200),
        ({"Origin": "https://proxy.test"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"X-Layerknn-Journal": "another"}, 409),
    ],
)
def test_only_the_apps_own_page_may_write(server, queue, answers, headers, status):
    action = ANSWER | {"records": queue.take("tab", "Ada")}
    assert server.client.post("api/act", json=action, headers=headers).status_code == status
    assert len(answers()) == (status == 200)


def test_large_or_unmeasured_requests_are_refused(server):
    stated = {"type": "http", "method": "POST", "path": "/api/act", "query_string": b""}
    headers = {"host": "localhost:1", "x-layerknn-token": "t", "content-length": str(2**20 + 1)}
    stated["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    assert guard.Rules("t").refusal(stated)[0] == 413
    assert server.client.post("api/act", content=iter([b"{}"])).status_code == 411


def test_no_file_is_served_and_no_answer_may_be_kept(server, run):
    for path in ("manifest.json", "api/%2e%2e/journal.sqlite", f"{run}/manifest.json", "docs"):
        assert server.client.get(path).status_code == 404
    headers = server.client.get("/").headers
    assert headers["cache-control"] == "no-store"
    assert "default-src 'none'; script-src 'nonce-" in headers["content-security-policy"]
    assert headers["referrer-policy"] == "no-referrer"


def test_the_token_is_traded_for_a_cookie_and_a_key_that_work_only_together(server):
    base, token = server.address.split("?token=")
    with httpx.Client(base_url=base, trust_env=False) as client:
        traded = client.get(server.address)
        cookie, page = traded.headers["set-cookie"], traded.next_request.url
        assert traded.status_code == 303 and "HttpOnly" in cookie and "SameSite=lax" in cookie
        assert token not in f"{cookie} {page}"
        entered = client.get(page).text
        key = re.search(r'givenKey = "(\w+)"', entered)[1]
        assert "p\\u00e1jaro" in entered
        headers = {"X-Layerknn-Token": key}
        assert "pájaro" in client.get("api/run", headers=headers).text

        # A server on another port gets the cookie, and a log the used ticket.
        replayed = client.get(page).text
        assert key not in replayed and "jaro" not in replayed
        for given in ("", *client.cookies.values()):
            assert client.get("api/run", headers={"X-Layerknn-Token": given}).status_code == 401
        client.cookies.clear()
        assert client.get("api/run", headers=headers).status_code == 401
        assert client.get(page).status_code == 401
        proxied = client.get(server.address, headers={"X-Forwarded-Proto": "https"})
        assert "Secure" in proxied.headers["set-cookie"]


@pytest.fixture
def started(run, monkeypatch):
    """Does all of `serve_review` but the serving. Returns the address that it announced."""
    monkeypatch.setattr(uvicorn.Server, "run", lambda self, sockets: None)

    def started(**options):
        lines = []
        serve_review(
            lk.Run.open(run), **{"port": 0, "browser": False, "announce": lines.append, **options}
        )
        return lines[-1].split()[-1]

    return started


def test_it_listens_locally_with_a_new_token_unless_given_one(started, monkeypatch):
    first, second = started(), started()
    assert first.startswith("http://127.0.0.1:")
    assert first.partition("token=")[2] != second.partition("token=")[2]
    monkeypatch.setenv("LAYERKNN_REVIEW_TOKEN", "x" * 20)
    assert started().endswith("/?token=" + "x" * 20)
    monkeypatch.setenv("LAYERKNN_REVIEW_TOKEN", "short")
    with pytest.raises(lk.Error, match="20 to 200"):
        started()


def test_exposing_it_warns(started, monkeypatch):
    listener = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8077))
    monkeypatch.setattr(serving, "_listening", lambda host, port: nullcontext(listener))
    with pytest.warns(UserWarning, match="nothing is encrypted"):
        assert started(host="0.0.0.0").startswith("http://localhost:8077/")


def test_a_busy_port_and_a_bad_name_are_refused(started):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(lk.Error, match="another"):
        started(port=busy.getsockname()[1])
    assert guard.checked_name("https://Review.example.com:8443/app") == "review.example.com"
    with pytest.raises(lk.Error, match="one host's name"):
        started(allow_hosts=["*"])
