import json
from xml.etree import ElementTree

import pytest

from benchmarks import publish
from benchmarks.__main__ import main
from benchmarks.race import judge, race
from benchmarks.row import BEST_PEER, Row, Target, groups, rows_of


def result(rate, role="ours", error=None):
    return {"role": role, "error": error, "median": {"rate": rate, "seconds": 1 / rate}}


RESULTS = {
    "us": result(90),
    "loop": result(100, "baseline"),
    "slow": result(10, "peer"),
    "fast": result(30, "peer"),
}


@pytest.mark.parametrize(
    ("target", "value", "verdict"),
    [
        (Target("us", ("loop",), "rate", 0.9, None), 0.9, "met"),
        (Target("us", ("loop",), "rate", 0.95, None), 0.9, "missed"),
        (Target("us", (BEST_PEER,), "rate", 5, None), 3, "missed"),
        (Target("us", ("slow", "loop"), "seconds", None, 1.1), 100 / 90, "missed"),
        (Target("us", (), "rate", None, 91), 90, "met"),
    ],
)
def test_a_target_is_judged_against_its_strongest_rival(target, value, verdict):
    judged = judge(target, RESULTS)
    assert (judged["value"], judged["verdict"]) == (pytest.approx(value), verdict)


def test_a_target_is_not_met_when_a_rival_failed_or_none_ran():
    target = Target("us", (BEST_PEER,), "rate", 1, None)
    assert judge(target, {**RESULTS, "fast": result(30, "peer", "boom")})["verdict"] == "failed"
    assert judge(target, {"us": result(90)})["verdict"] == "not run"


def test_rows_have_distinct_names_and_targets_that_name_their_entrants():
    rows = [row for group in groups() for row in rows_of(group).values()]
    assert len({row.name for row in rows}) == len(rows)
    for row in rows:
        assert row.targets, row.name
        for target in row.targets:
            assert {target.subject, *target.against} <= {*row.entrants, BEST_PEER}, row.name


def test_a_wrong_answer_gives_no_figure():
    baseline = rows_of("loop")["tiny"].entrants["generator chain"]
    row = Row("tiny", "", baseline.size, lambda size: 0, entrants={baseline.name: baseline})
    raced = race("loop", row, rounds=1, quick=True, peers=False)["entrants"][baseline.name]
    assert raced["error"].startswith("wrong answer")
    assert raced["median"] is None


def test_a_row_that_does_not_exist_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["tinny"])
    assert "no row or group matches 'tinny'" in capsys.readouterr().err


def test_a_run_prints_its_ratios_and_only_a_full_one_is_published(tmp_path, capsys):
    results, page = tmp_path / "results.json", tmp_path / "page.md"
    assert main(["tiny", "--quick", "--no-peers", "--json", str(results)]) == 0
    assert "at least 1.20x" in capsys.readouterr().out

    page.write_text(f"before\n{publish.START}\nstale\n{publish.END}\nafter\n")
    with pytest.raises(SystemExit):
        publish.main([str(results), "--page", str(page)])
    assert "stale" in page.read_text()

    results.write_text(json.dumps({**json.loads(results.read_text()), "quick": False, "rounds": 3}))
    publish.main([str(results), "--page", str(page)])
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "| tiny | rate: aiodata, fused / generator chain |" in text
    assert "generator chain" in [
        each.text for each in ElementTree.parse(tmp_path / "page.svg").iter()
    ]
