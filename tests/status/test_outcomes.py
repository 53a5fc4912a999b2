"""Late labels: how they are matched to inputs, and what they may and may not prove."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import layerknn as lk
from benchmarks.loop.world import NAMES, Inputs, World
from layerknn.cli import main
from layerknn.data.side_data import SideData
from layerknn.data.tables import writers
from layerknn.detector.guarantees import Guarantees
from layerknn.journal import latest
from layerknn.journal.journal import Journal


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("outcomes") / "run"
    return World.built(path, np.random.default_rng(0), Guarantees(0.05)).repository.path


@pytest.fixture
def run(built, tmp_path):
    return World(built, tmp_path / "journal.sqlite")


def served(run, count, wrong, spot_check=0.05, prefix="T", seed=0, segment=""):
    """A table of recorded inputs, of whose accepted answers exactly the share `wrong` is."""
    random = np.random.default_rng(seed + 10)
    inputs, ids = Inputs.drawn(random, count), np.array([f"{prefix}{x}" for x in range(count)])
    side_data = replace(SideData.none(count), segments=np.full(count, segment, object))
    result, numbers = run.record(inputs, spot_check, ids, random=random, side_data=side_data)
    accepted = np.flatnonzero(result.accepted)
    errs = np.isin(np.arange(count), random.permutation(accepted)[: round(wrong * len(accepted))])
    labels = np.array(NAMES)[(result.answer + errs) % len(NAMES)]
    columns = {"id": ids, "record": numbers, "label": labels, "accepted": result.accepted}
    return pd.DataFrame(columns | {"wrong": errs})


@pytest.mark.parametrize(("wrong", "verdict"), [(0.02, "kept"), (0.2, "broken")])
@pytest.mark.parametrize("spot_check", [0, 0.05])
def test_labels_for_all_inputs_give_the_exact_error_rate(run, wrong, verdict, spot_check):
    day = served(run, 400, wrong, spot_check)
    status, exact = run.outcomes(day.id, day.label).status(), day.wrong[day.accepted].mean()
    rate, (budget,) = status.accepted_error_rate, status.budgets
    assert (rate.value, rate.low, rate.high) == pytest.approx((exact,) * 3)
    assert (status.budget, rate.labels, status.open_items) == (verdict, day.accepted.sum(), 0)
    assert (budget.covered, budget.uncovered) == (day.accepted.sum(), 0)
    assert budget.allowance == max(np.ceil(day.wrong.sum() - 0.05 * budget.covered), 0)


def test_errors_alone_break_a_budget_only_if_they_are_too_many(run):
    calm = served(run, 1_000, 0.04).query("wrong")
    assert not run.outcomes(calm.id, calm.label).status().alert
    bad = served(run, 500, 0.25, prefix="U", seed=1).query("wrong")
    status = run.outcomes(records=bad.record, labels=bad.label).status()
    assert (status.budget, status.alert) == ("broken", True)
    assert status.accepted_error_rate.high > 0.9
    # Complaints come late, so inputs without any do not end the break.
    served(run, 3_000, 0.25, prefix="V", seed=2)
    assert run.status().budget == "broken"


@pytest.mark.parametrize("spot_check", [0, 0.05, 0.9])
def test_right_answers_alone_never_prove_a_budget_that_is_not_kept(run, spot_check):
    for seed in range(3):
        day = served(run, 600, 0.08, spot_check, prefix=f"{seed}-", seed=seed)
        status = run.outcomes(day.id[~day.wrong], day.label[~day.wrong]).status()
        assert status.budget == "unknown"
        assert status.accepted_error_rate.high == pytest.approx(0.08, abs=0.002)


def test_a_label_out_of_turn_passes_over_nothing_and_waits_for_its_turn(run):
    first, second = (served(run, 200, 0, 0.3, x, seed) for seed, x in enumerate("AB"))
    run.outcomes(second.id, second.label)
    checks = latest.spot_checks(run.journal)
    assert not checks.passed_over.any()
    assert not checks.answered.any()
    assert run.status().budgets[0].unanswered == 0
    queue = run.queue()
    run.review(queue.index, first.set_index("record").label[queue.index])
    assert latest.spot_checks(run.journal).answered.all()


def test_a_file_of_ids_that_is_given_to_review_holds_late_labels_too(run, tmp_path):
    day = served(run, 300, 0.25)
    day[day.wrong][["id", "label"]].to_csv(file := tmp_path / "late.csv", index=False)
    run.review_file(file)
    assert run.status().budget == "broken"
    assert not latest.spot_checks(run.journal).passed_over.any()


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        (["T0", "nobody"], ["ant", "ant"], 'position 1: .* no input with the id "nobody"'),
        (["T0", "T1"], ["ant", "owl"], 'position 1: the label "owl"'),
        (["T0", "T0"], ["ant", "bee"], "position 1: position 0 gives the same input another"),
        (["T0", 3], ["ant", "ant"], "position 1: the id 3 is a position"),
        (["T0", "T1"], ["ant"], "2 inputs but 1 labels"),
    ],
)
def test_a_refusal_names_its_row_and_stores_nothing(run, ids, labels, message):
    served(run, 20, 0, 1)
    run.record(Inputs.drawn(np.random.default_rng(1), 5), 1)
    with pytest.raises(lk.Error, match=message):
        run.outcomes(ids, labels)
    assert run.reviews().empty


def test_an_id_that_records_share_needs_its_segment_or_record(run):
    _, zenith = (served(run, 5, 0, 0, seed=x, segment=y) for x, y in enumerate(["acme", "zenith"]))
    with pytest.raises(lk.Error, match='the records 1, 6 all have the id "T0"'):
        run.outcomes("T0", "ant")
    with pytest.raises(lk.Error, match='recorded for the segment "acme", "zenith", not "other"'):
        run.outcomes("T0", "ant", segment="other")
    run.outcomes(["T0", "T1", "T2"], ["ant", None, lk.UNKNOWN], segment="zenith")
    assert run.reviews().label.to_dict() == {zenith.record[0]: 0, zenith.record[2]: lk.UNKNOWN}


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
def test_the_command_reads_any_table_and_names_a_faulty_row(run, tmp_path, suffix):
    day, file = served(run, 30, 0.2, prefix="00"), tmp_path / f"late.{suffix}"
    table = day[["id", "label"]].rename(columns={"id": "Ticket"})
    words = "outcomes", run.repository.path, file, "--id-column", "ticket", "--json"

    def applied(rows):
        writers.write([rows], file)
        return CliRunner().invoke(main, [*map(str, words), "--journal", str(run.journal.path)])

    refused = applied(table.replace("004", "99"))
    assert refused.exit_code == 1
    assert f"row {5 + (suffix in ('csv', 'xlsx'))}: " in refused.stderr
    assert run.reviews().empty
    assert json.loads(applied(table).stdout)["new"] == 30
    assert json.loads(applied(table).stdout)["repeated"] == 30
    assert run.reviews().label_name.tolist() == day.label.tolist()


def test_erase_takes_a_late_label_along(run):
    day = served(run, 50, 0, 0, prefix="secret-")
    run.outcomes(day.id, day.label).erase(["secret-17"])
    assert len(run.reviews()) == 49
    assert b"secret-17" not in run.journal.path.read_bytes()


def test_errors_that_are_known_tighten_assess(run):
    later = Inputs.drawn(np.random.default_rng(5), 1_000)
    before, day = run.assess(later).accepted.mean(), served(run, 1_500, 0.2, 0)
    run.outcomes(day.id[day.wrong], day.label[day.wrong])
    (rule,) = run._current().steering.course.rules()
    assert rule.debt.errors >= day.wrong.sum() - 0.05 * day.accepted.sum()
    assert run.assess(later).accepted.mean() < before - 0.05


def test_erase_takes_the_name_of_a_segment_that_has_no_record_left(run):
    served(run, 3, 0, 1, segment="Ada Quill")
    served(run, 3, 0, 0, prefix="U", segment="acme")
    run.erase(["T0", "T1", "U0"])
    assert set(latest.segment_names(run.journal).values()) == {"", "Ada Quill", "acme"}
    run.erase(["T2"])
    assert b"Ada Quill" not in run.journal.path.read_bytes()
    assert run.status().to_frame("segment").index.tolist() == ["acme"]


def test_the_status_reads_the_spot_checks_once(run, monkeypatch):
    day, reads, read = served(run, 100, 0, 0.5), [], Journal.spot_checks
    run.outcomes(day.id, day.label)
    monkeypatch.setattr(Journal, "spot_checks", lambda x: reads.append(x) or read(x))
    assert run.status().spot_checks > 20
    assert len(reads) == 1
