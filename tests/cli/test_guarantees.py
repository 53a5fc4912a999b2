import pytest

import layerknn as lk
from layerknn.cli import fit
from layerknn.core.classes import Classes


def test_class_budgets_are_fitted_described_kept_and_removed(cli, run, files, digits):
    first, second, _ = digits.names
    budgets = ["--class-risk", f"{first}=0.3", "--class-miss", f"{first},{second}=0.2"]
    said = cli(
        "fit", run, files / "heldout.csv", "--max-risk", 0.2, "--answer", "corrected", *budgets
    )
    for part in ("fitted on", "calibrated on", "second opinion", f'class "{first}"', "softmax"):
        assert part in said.stdout
    more = ["--class-risk", "none", "--coverage", 0.8, "--coverage-by-class"]
    detector = cli.json("calibrate", run, files / "test.csv", *more)["detector"]
    assert (detector["answer"], detector["coverage_by_class"]) == ("corrected", True)
    assert detector["class_risk"] == []
    assert detector["class_miss"] == [{"classes": [0, 1], "limit": 0.2}]
    refusal = cli.refusal("calibrate", run, files / "test.csv", "--class-miss", "nein=0.1")
    assert '--class-miss: "nein" is not one of' in refusal
    twice = ["--class-risk", "nine=0.1", "--class-risk", "NINE=0.2"]
    assert 'class "nine" twice' in cli.refusal("calibrate", run, files / "test.csv", *twice)


def test_classes_are_read_as_people_type_them():
    classes = Classes(4, ["Fraud", "tench, Tinca", "7", "a=b"])
    texts = ["fraud = 0.1", "tench, Tinca=0.2", "7, FRAUD=0.3", "a=b=0.4"]
    found = fit.class_budgets(texts, classes, "--class-risk")
    assert {tuple(map(classes.parse, key)): limit for key, limit in found.items()} == {
        (0,): 0.1,
        (1,): 0.2,
        (2, 0): 0.3,
        (3,): 0.4,
    }


@pytest.mark.parametrize("texts", [["0.1"], ["a"], ["a=5%"], ["a=0.1,b=0.2"], ["a=0.1", "a=0.2"]])
def test_a_malformed_budget_is_refused(texts):
    with pytest.raises(lk.Error, match="takes CLASS=R"):
        fit.class_budgets(texts, Classes(2, ["a", "b"]), "--class-risk")
