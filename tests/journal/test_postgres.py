"""What only a journal on a database server has to cope with."""

import multiprocessing
import pickle
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import psycopg
import pytest
from click.testing import CliRunner

import layerknn as lk
from benchmarks.loop.world import Inputs, World
from benchmarks.postgres import PostgresServer
from layerknn.cli import main
from layerknn.journal import address, database, erasure, postgres_connection, sqlite
from layerknn.journal import postgres as pool
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue


@pytest.fixture
def url(postgres):
    return postgres.journal()


@pytest.fixture
def shared(run, url):
    world = World(run.repository.path, url)
    with closing(world.journal.database):
        yield world


@pytest.fixture
def admin(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield connection


@contextmanager
def impatient():
    """Only for a wait that is meant to fail. Any other may take longer on a loaded machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "PATIENCE_SECONDS", 0.3)
        yield patch


def journal_at(url):
    return Journal(address.read(url))


def count(journal):
    with journal.database.writing() as connection:
        return database.count_on(connection, "last_change", 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("postgresql://tester:se%63ret@{place}", "password authentication failed"),
        (" POSTGRES://tester@{place}?pass%77ord=secret&sslpassword=secret", "authentication"),
        ("postgresql+psycopg://tester:secret@{place}", "authentication"),
        ("postgresql://tester:a@secret@{place}", "Percent-encode"),
        ("postgresql://tester:1/secret@{place}", "Percent-encode"),
        ("postgresql://tester:secret%zz@{place}", "Percent-encode"),
        ("postgresql://{place}?password=a@secret", "Percent-encode"),
        ("postgresql://{place}?password=a&secret=b", "Percent-encode"),
        ("postgresql://tester:secret", "a URL like"),
        ("postgresql:/tester:secret@{place}", "not as a Path"),
        ("mysql://tester:secret@{place}", "a URL like"),
        ("user=tester password=secret", "a URL like"),
        ('postgresql://tester:secret@{place}?schema=a"b', "name of the journal's schema"),
    ],
)
def test_no_refusal_shows_a_password(fitted, postgres, given, message):
    given = given.format(place=f"127.0.0.1:{postgres.port}/postgres")
    with pytest.raises(lk.Error, match=message) as caught:
        lk.Run.open(fitted, journal=given).queue()
    result = CliRunner().invoke(main, ["status", str(fitted), "--journal", given])
    assert result.exit_code == 1 and message in result.output
    shown, error = result.output, caught.value
    while error:
        shown, error = shown + "".join(traceback.format_exception(error)), error.__context__
    assert "secret" not in shown and "se%63ret" not in shown


def test_the_commands_take_a_url_and_never_show_its_password(shared, day, postgres, url, tmp_path):
    day(shared, 300, 0.3)
    day(shared, 100, 0.3, answer=False)
    folder, sheet = shared.repository.path, tmp_path / "sheet.csv"
    shown = repr([shared, shared.journal_info(), vars(shared.journal), shared.status().to_dict()])
    for name, *more in (["queue", "--out", sheet], ["learn"], ["status"], ["journal"], ["link"]):
        result = CliRunner().invoke(main, list(map(str, [name, folder, *more, "--journal", url])))
        assert result.exit_code == 0, result.output
        shown += result.output
    assert f"--journal '{url.replace(f':{postgres.password}', '')}'" in shown
    stored = b"".join(x.read_bytes() for x in folder.rglob("*") if x.is_file())
    assert postgres.password not in shown and postgres.password.encode() not in stored
    assert not list(folder.glob("journal*"))


def test_the_password_may_come_from_the_environment_or_a_file(postgres, url, monkeypatch, tmp_path):
    plain, file = url.replace(f":{postgres.password}", ""), tmp_path / "pgpass"
    file.write_text(f"*:*:*:tester:{postgres.password}\n")
    file.chmod(0o600)
    for number, setting in enumerate({"PGPASSWORD": postgres.password, "PGPASSFILE": file}.items()):
        with monkeypatch.context() as patch:
            patch.setenv(setting[0], str(setting[1]))
            assert count(journal_at(plain)) == number + 1


def test_servers_that_start_at_once_make_one_journal_and_take_turns(url):
    def work(journal):
        return [(journal.identity(), count(journal)) for _ in range(10)]

    with ThreadPoolExecutor(6) as threads:
        done = [x for own in threads.map(work, map(journal_at, [url] * 6)) for x in own]
    assert sorted(done) == [(done[0][0], number) for number in range(1, 61)]


def test_pickled_and_forked_journals_have_connections_of_their_own(url):
    journal = journal_at(url)
    with journal.database.writing() as connection:
        database.count_on(connection, "last_change", 1)
        child = multiprocessing.get_context("fork").Process(target=count, args=[journal])
        child.start()
    child.join()
    assert (count(journal), count(pickle.loads(pickle.dumps(journal)))) == (3, 4)


def test_many_threads_share_a_few_connections(url, admin):
    journal = journal_at(f"{url}&application_name=crowd")

    def work(_):
        with journal.snapshot(), journal.database.writing():
            return journal.names()

    count(journal)
    with ThreadPoolExecutor(20) as threads:
        assert len(list(threads.map(work, range(60)))) == 60
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'crowd'"
    assert 1 < admin.execute(query).fetchone()[0] <= pool.READERS + 2


def test_leases_and_times_do_not_go_by_this_machines_clock(shared, day, monkeypatch):
    day(shared, 20, 1, answer=False)
    queue, now = Queue(shared.journal), time.time()
    first = queue.take("tab", "Ada")
    monkeypatch.setattr(time, "time", lambda: now + 10**6)
    assert queue.take("other", "Bo") != first
    day(shared, 1, 1)
    assert abs(shared.journal.records()["time"] - now).max() < 600
    assert abs(shared.reviews()["answered"].iloc[0].timestamp() - now) < 600


def test_recording_and_answering_take_few_round_trips(shared, random, monkeypatch):
    shared.record(Inputs.drawn(random, 1), 0)
    trips, exchange = [], postgres_connection.PostgresConnection._exchange

    def noted(self, waiting, seconds):
        trips.append([text for text, *_ in waiting])
        exchange(self, waiting, seconds)

    def under_the_lock():
        return [any(b"advisory" in x for x in trip) for trip in trips][::-1].index(True)

    monkeypatch.setattr(postgres_connection.PostgresConnection, "_exchange", noted)
    shared.record(Inputs.drawn(random, 64), 0.5, random.integers(10**9, size=64))
    assert under_the_lock() <= 4
    numbers = Queue(shared.journal).take("tab", "Ada")
    assert under_the_lock() <= 3
    Queue(shared.journal).decide(numbers, 0, "Ada", "key")
    assert under_the_lock() <= 10


def test_a_frozen_writer_loses_the_lock_and_its_write(url, monkeypatch):
    frozen, other, evicted = journal_at(url), journal_at(url), pool.Postgres._evicted
    with pytest.raises(lk.Error, match="was lost"), frozen.database.writing() as connection:
        connection.execute("DELETE FROM settings").fetchall()
        with impatient() as patch:
            # The frozen one's session may take its time to end.
            monkeypatch.setattr(pool.Postgres, "_evicted", lambda x: (evicted(x), patch.undo())[0])
            assert count(other) == 1
    assert count(frozen) == 2


def test_a_busy_writer_keeps_the_lock(url, admin):
    busy, other = journal_at(url), journal_at(url)

    def work():
        with busy.database.writing() as connection:
            connection.execute("SET LOCAL lock_timeout = 0")
            connection.execute("SELECT pg_advisory_xact_lock(7)::text").fetchone()

    with ThreadPoolExecutor(1) as thread, admin.transaction():
        admin.execute("SELECT pg_advisory_xact_lock(7)")
        job, waits = thread.submit(work), "SELECT 1 FROM pg_locks WHERE objid = 7 AND NOT granted"
        while not (job.done() or admin.execute(waits).fetchone()):
            time.sleep(0.01)
        with impatient(), pytest.raises(lk.Error, match="is locked"):
            count(other)
    job.result()


def test_a_write_whose_confirmation_is_lost_is_not_sent_again(url, monkeypatch):
    journal, exchange = journal_at(url), postgres_connection.PostgresConnection._exchange

    def cut(self, waiting, seconds):
        exchange(self, waiting, seconds)
        if waiting[-1][0] == b"COMMIT":
            raise ConnectionResetError("reset")

    assert count(journal) == 1
    with monkeypatch.context() as patch, pytest.raises(lk.Error, match="all of that or nothing"):
        patch.setattr(postgres_connection.PostgresConnection, "_exchange", cut)
        count(journal)
    assert count(journal) == 3


def test_records_survive_a_kill_and_a_silent_server_is_given_up(run, random, monkeypatch):
    with PostgresServer(fsync="off", synchronous_commit="off", wal_writer_delay="10s") as server:
        run = World(run.repository.path, server.journal())
        for _ in range(3):
            run.record(Inputs.drawn(random, 1), 0)
        spare = journal_at(run.journal.path)
        assert len(spare.records()) == 3
        server.kill()
        with pytest.raises(lk.Error, match="Cannot connect"):
            run.queue()
        server.start()
        assert len(spare.records()) == 3
        assert run.record(Inputs.drawn(random, 1), 0)[1].tolist() == [4]

        monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.1)
        monkeypatch.setattr(postgres_connection, "SILENT_SECONDS", 0.5)
        try:
            with pytest.raises(lk.Error, match="said nothing"), spare.snapshot():
                server.signal(signal.SIGSTOP)
                spare.records()
        finally:
            server.signal(signal.SIGCONT)


def test_schemas_keep_journals_apart_and_foreign_tables_unharmed(postgres, admin):
    admin.execute("CREATE TABLE public.items AS SELECT 7 AS number")
    one, other = (journal_at(f"{postgres.url}{x}") for x in ("", "?options=-csearch_path%3Dsecond"))
    assert not one.exists() and len(one.records()) == 0 and not one.exists()
    assert (count(one), count(one), count(other)) == (1, 2, 1)
    with pytest.raises(lk.Error, match="not a layerknn journal"):
        count(journal_at(f"{postgres.url}?schema=public"))
    assert admin.execute("SELECT number FROM public.items").fetchall() == [(7,)]

    admin.execute("DROP SCHEMA second CASCADE")
    assert count(other) == 1
    admin.execute("UPDATE layerknn.layerknn SET format = 99")
    for action in (one.records, lambda: count(one), journal_at(postgres.url).records):
        with pytest.raises(lk.Error, match=r"format 99.*Upgrade"):
            action()


def test_a_user_needs_only_a_schema_of_their_own(run, day, postgres, admin):
    admin.execute("CREATE ROLE modest LOGIN PASSWORD 'modest'")
    url = f"postgresql://modest:modest@127.0.0.1:{postgres.port}/postgres"
    run = World(run.repository.path, f"{url}?schema=own")
    with pytest.raises(lk.Error, match=r"permission denied.*Give this user"):
        day(run, 5, 1)
    admin.execute("CREATE SCHEMA own AUTHORIZATION modest")
    day(run, 5, 1)
    assert run.erase(records=[1]).journal_info()["records"] == 4


@contextmanager
def reading_elsewhere(journal):
    began, done = threading.Event(), threading.Event()

    def read():
        with journal.snapshot():
            began.set()
            done.wait()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(read)
        began.wait(300)
        try:
            yield
        finally:
            done.set()


def test_an_erasure_gives_way_to_whoever_has_a_table(shared, day, postgres):
    day(shared, 5, 1)
    with psycopg.connect(postgres.url) as other:
        other.execute(f"LOCK {shared.journal.path.schema}.samples IN ACCESS SHARE MODE")
        with impatient(), pytest.raises(lk.Error, match="not finished"):
            shared.erase(records=[1])
    assert not erasure.unfinished(shared.erase(records=[1]).journal)


def test_an_erased_input_is_in_no_file_of_a_table(shared, random, postgres, admin):
    names = [f"person{x}." for x in range(200)]
    shared.record(Inputs.drawn(random, 200), 1, np.array(names))
    Queue(shared.journal).review(dict.fromkeys(range(1, 201), 0))
    admin.execute("ANALYZE")
    before = shared.journal_info()["bytes"]
    with (
        reading_elsewhere(shared.journal),
        impatient(),
        pytest.raises(lk.Error, match="not finished"),
    ):
        shared.erase(names[::2])
    shared.erase(names[::2])
    admin.execute("CHECKPOINT")
    files = (x for x in (postgres.folder / "data" / "base").rglob("*") if x.is_file())
    content = b"".join(x for file in files if b"person" in (x := file.read_bytes()))
    assert [name for name in names if name.encode() in content] == names[1::2]

    schema = shared.journal.path.schema
    sizes = (f"SELECT pg_column_size(t) AS size FROM {schema}.{x} AS t" for x in sqlite.tables())
    (total,) = admin.execute(f"SELECT sum(size) FROM ({' UNION ALL '.join(sizes)}) AS x").fetchone()
    assert shared.journal_info()["bytes"] == pytest.approx(total, rel=0.02) and total < 0.6 * before
