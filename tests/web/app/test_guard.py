"""Who may reach the app, tried on a server that the test starts itself."""

import json
import re
import socket
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from click.testing import CliRunner
from starlette.applications import Starlette
from starlette.routing import Mount

import layerknn as lk
from layerknn.cli import main
from layerknn.web import app, guard, hosting, links
from layerknn.web.hosting import serve_review

ANSWER = {"kind": "answer", "key": "k", "label": 0, "holder": "tab", "reviewer": "Ada"}
FOR_LEADS = {
    f"/api/{name}"
    for name in [
        "disputes",
        "audit",
        "guarantees",
        "relabel",
        "learn",
        "labels",
        "candidates",
        "classes/add",
        "classes/edit",
        "classes/merge",
        "classes/rows",
        "classes/decline",
        "links",
        "links/make",
        "links/revoke",
    ]
}


@pytest.mark.filterwarnings("ignore:No threshold", "ignore:The guarantee is waiting")
def test_every_route_with_no_link_a_revoked_one_and_each_role(server):
    people = {"Ada": False, "Cy": True, "Gone": True}
    tokens = {x: server.link(x, lead).partition("token=")[2] for x, lead in people.items()}
    links.revoke_link(server.run, "gone")
    tokens |= {"nobody": "", "wrong": "wrong"}
    every = [*app.router.routes, *app.lead_router.routes]
    assert {x.path for x in every} > FOR_LEADS
    for route, (name, token) in product(every, tokens.items()):
        # An empty body is refused after the guard and the role, so nothing is changed but by learn.
        response = server.client.request(
            *route.methods, route.path, headers={"X-Layerknn-Token": token}, json={}
        )
        if name not in ("Ada", "Cy"):
            word = "revoked" if name == "Gone" else "token"
            assert (response.status_code, word in response.text) == (401, True), route.path
        elif name == "Ada" and route.path in FOR_LEADS:
            assert response.status_code == 403, route.path
        else:
            assert response.status_code in (200, 400), route.path
    for token in ("", "é", tokens["Gone"]):
        assert server.client.get(f"/?token={token}").status_code == 401
    server.learnt()


def test_a_reviewer_works_under_their_own_name_and_rules_on_nothing(server, queue, answers):
    ada, bo = server.link("Ada"), server.link("Bo")
    step = ANSWER | {"records": queue.take("tab", "Ada")}
    assert server.post("act", **step, link=bo).status_code == 412
    assert server.post("next", count=1, have=[], link=bo).status_code == 412
    assert server.post("history", link=bo).status_code == 412
    assert server.post("act", **step | {"kind": "ruling"}, link=ada).status_code == 403
    assert answers() == {}
    server.post("act", **step, link=ada)
    undone = server.post("act", **step | {"kind": "undo", "reviewer": "Bo"}, link=bo)
    assert (undone.status_code, len(answers())) == (400, 1)


def test_links_are_made_listed_and_revoked_and_only_their_hashes_are_stored(server, run):
    def link(*words):
        return CliRunner().invoke(main, ["link", str(run), *words])

    def role(address):
        with httpx.Client(base_url=server.base, trust_env=False, follow_redirects=True) as client:
            key = re.search(r'givenKey = "(\w+)"', client.get(address).text)
            secrets.extend([address.partition("token=")[2], *client.cookies.values()])
            if key:
                secrets.append(key[1])
                assert client.get("api/run").status_code == 401
                data = client.get("api/run", headers={"X-Layerknn-Token": key[1]}).json()
                return data["name"], data["lead"]
        return None

    secrets = []
    assert "Nobody has a link" in link().output
    first = link("Zoë  Li", "--address", server.base).output.split()[-1]
    assert role(first) == ("Zoë Li", False)
    second = link("zoë li", "--lead", "--address", server.base).output.split()[-1]
    assert (role(first), role(second)) == (None, ("Zoë Li", True))
    stored = b"".join(x.read_bytes() for x in run.glob("journal.sqlite*"))
    assert not [x for x in secrets if x.encode() in stored]
    assert link("Zoë Li", "--revoke").exit_code == 0 and role(second) is None
    (listed,) = json.loads(link("--json").output)
    assert (listed["name"], listed["role"], bool(listed["revoked"])) == ("Zoë Li", "lead", True)
    assert "needs NAME" in link("--revoke").output
    with pytest.raises(lk.Error, match="The names are"):
        links.revoke_link(server.run, "Bo")
    for name, address in ((" ", server.base), ("Bo", "review.example.com")):
        with pytest.raises(lk.Error, match=r"1 to 80|no address"):
            links.make_link(server.run, name, address=address)


def test_a_proxys_header_names_the_visitor_only_if_asked_and_only_beside_the_token(server):
    def visitor(*headers):
        response = server.client.get("api/run", headers=list(headers))
        return response.is_success and (response.json()["name"], response.json()["lead"])

    zoe, cy = ("X-User", "Zoë".encode()), ("X-User", "CY@example.com")
    assert visitor(zoe) == (None, True)
    server.restart(name_header="X-User", leads=frozenset(["cy@example.com"]))
    assert (visitor(zoe), visitor(cy)) == (("Zoë", False), ("CY@example.com", True))
    assert not (visitor() or visitor(cy, zoe) or visitor(cy, ("X-Layerknn-Token", "")))
    personal = "X-Layerknn-Token", server.link("Bo").partition("token=")[2]
    assert visitor(cy, personal) == ("Bo", False)


def test_the_app_works_under_a_mount(server):
    server.restart(wrap=lambda served: Starlette(routes=[Mount("/review", served)]))
    with httpx.Client(trust_env=False, follow_redirects=True) as client:
        entered = client.get(server.link("Ada").replace("/?", "/review/?"))
        assert re.search(r'givenKey = "(\w+)"', entered.text) and entered.url.path == "/review/"
        assert client.get(f"{server.base}review/api/run").status_code == 401
    assert server.client.get("review/api/run").is_success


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


def test_the_header_needs_a_fixed_token_which_is_then_not_printed(started, monkeypatch):
    for options, words in [
        ({"name_header": "X-User"}, "only the proxy knows"),
        ({"name_header": "X User:"}, "no name like"),
        ({"leads": ["Cy"]}, "needs name_header"),
        ({"second_answers": 5}, "no share"),
    ]:
        with pytest.raises(lk.Error, match=words):
            started(**options)
    monkeypatch.setenv("LAYERKNN_REVIEW_TOKEN", "x" * 20)
    assert "token" not in started(name_header="X-User", leads=["Cy"])


def test_exposing_it_warns(started, monkeypatch):
    listener = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8077))
    monkeypatch.setattr(hosting, "_listening", lambda host, port: nullcontext(listener))
    with pytest.warns(UserWarning, match="nothing is encrypted"):
        assert started(host="0.0.0.0").startswith("http://localhost:8077/")


def test_a_busy_port_and_a_bad_name_are_refused(started):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(lk.Error, match="another"):
        started(port=busy.getsockname()[1])
    assert guard.checked_name("https://Review.example.com:8443/app") == "review.example.com"
    with pytest.raises(lk.Error, match="one host's name"):
        started(allow_hosts=["*"])
