import ast
import inspect
import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

import aiodata
from benchmarks import publish
from benchmarks.__main__ import main
from benchmarks.features.__main__ import main as features
from benchmarks.features.row import all_rows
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
        assert row.targets or row.name in rows_of("trainer"), row.name  # theirs go by the cores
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


def test_an_entrant_without_the_gil_runs_only_on_the_interpreter_given_for_it(tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho the other interpreter; exit 3")
    python.chmod(0o755)
    row = rows_of("call")["no-gil"]
    row = replace(row, entrants={"aiodata, no GIL": row.entrants["aiodata, no GIL"]})
    settings = {"rounds": 1, "quick": True, "peers": False}
    assert race("call", row, **settings)["targets"][0]["verdict"] == "not run"
    raced = race("call", row, free_threaded=python, **settings)
    assert "the other interpreter" in raced["entrants"]["aiodata, no GIL"]["error"]


def test_a_run_prints_its_ratios_and_only_a_whole_one_is_published(tmp_path, capsys):
    results = tmp_path / "results.json"
    assert main(["tiny", "--quick", "--no-peers", "--json", str(results)]) == 0
    assert "at least 1.20x" in capsys.readouterr().out

    run, page = json.loads(results.read_text()), tmp_path / "two-cores.md"
    run["machine"]["cores"] = 2
    for change, refusal in [({}, "--quick"), ({"quick": False, "rounds": 3}, "it lacks io, ")]:
        results.write_text(json.dumps(run := {**run, **change}))
        with pytest.raises(SystemExit):
            publish.main([str(results), "--folder", str(tmp_path)])
        assert refusal in capsys.readouterr().err and not page.exists()

    rows = [{**run["rows"][0], "name": name} for group in groups() for name in rows_of(group)]
    results.write_text(json.dumps({**run, "rows": rows}))
    publish.main([str(results), "--folder", str(tmp_path)])
    for row in ("tiny", "growth-tiny"):
        ratio = rf"\| {row} \|.*aiodata, fused / generator chain: \S+ \(≥ 1.20x\)"
        assert re.search(ratio, page.read_text(encoding="utf-8"))
    chart = ElementTree.parse(tmp_path / "two-cores.svg")
    assert "generator chain" in [each.text for each in chart.iter()]


# These move no elements, or need a cluster and have a row in `python -m benchmarks`.
WITHOUT_ROWS = {
    *["cardinality", "explain", "options", "open_sync", "stateless"],
    *["load_checkpoint", "save_checkpoint", "sharded_filename", "sharded_filespec"],
    *["otel.observe", "ray.distribute", "torch.gather_checkpoints"],
}


def public_functions():
    yield from (name for name in vars(aiodata.Dataset) if not name.startswith("_"))
    yield from (name for name in aiodata.__all__ if inspect.isfunction(getattr(aiodata, name)))
    folder = Path(aiodata.__file__).with_name("integrations")
    for path in [*folder.glob("*.py"), *folder.glob("*/__init__.py")]:  # an import needs an extra
        module = path.parent.name if path.stem == "__init__" else path.stem
        for names in re.findall(r"__all__ = (\[[^]]*])", path.read_text()):
            yield from (f"{module}.{name}" for name in ast.literal_eval(names) if name.islower())


def test_every_public_function_has_a_row_among_the_features():
    words = {word for row in all_rows() for word in re.findall(r"[\w.]+", row.title)}
    assert set(public_functions()) - words == WITHOUT_ROWS


def test_features_are_listed_with_the_worst_first(tmp_path):
    table = tmp_path / "features.md"
    options = ["--rounds", "1", "--scale", "0.002", "--markdown", str(table)]
    assert features(["range", "flat_map, small mapped*", "write_csv", *options]) == 0
    rows = [line.split(" | ") for line in table.read_text("utf-8").splitlines()[8:]]
    overs = [float(row[1]) for row in rows]
    assert len(rows) == 3 and overs == sorted(overs, reverse=True)
