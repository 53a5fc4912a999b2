import pytest

import layerknn as lk
from layerknn.cli import budgets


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
    assert '--class-miss names "nein". Closest: "nine"' in refusal


def test_classes_are_read_as_people_type_them():
    names = ["Fraud", "tench, Tinca", "7", "a=b"]
    texts = ["fraud = 0.1", "tench, Tinca=0.2", "7, 1=0.3", "a=b=0.4"]
    assert budgets.parse(texts, names, "--class-risk") == {
        ("Fraud",): 0.1,
        ("tench, Tinca",): 0.2,
        ("7", 1): 0.3,
        ("a=b",): 0.4,
    }


@pytest.mark.parametrize("texts", [["0.1"], ["a"], ["a=5%"], ["a=0.1,b=0.2"], ["a=0.1", "A=0.2"]])
def test_a_malformed_budget_is_refused(texts):
    with pytest.raises(lk.Error, match="takes CLASS=R"):
        budgets.parse(texts, ["a", "b"], "--class-risk")
