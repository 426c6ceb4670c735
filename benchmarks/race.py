"""Runs a row's entrants in turn, checks their answers, and judges the row's targets."""

import contextlib
import functools
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import format_figure
from benchmarks.row import BEST_PEER, Row, Target

ROOT = Path(__file__).parent.parent
TRIAL_TIMEOUT = 400
QUICK_DIVISOR = 10


class TrialError(Exception):
    pass


def run_trial(group, row, entrant, size, root: Path = ROOT, python=sys.executable) -> dict:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        result = Path(folder, "result.json")
        process = subprocess.Popen(
            [python, "-m", "benchmarks.trial", group, row, entrant, str(size), result],
            cwd=root,
            # Without cached bytecode, imports and worker start-up would time the compiler.
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": ""},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            status = process.wait(TRIAL_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise TrialError(f"not finished after {TRIAL_TIMEOUT} s") from None
        finally:
            # Workers left behind would take a core from the next entrant.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status != 0:
            log.seek(0)
            output = log.read()[-3000:].decode(errors="replace")
            raise TrialError(f"exit status {status}\n{output}")
        return json.loads(result.read_text())


def race(
    group: str, row: Row, *, rounds: int, quick: bool, peers: bool, free_threaded=None
) -> dict:
    expected = functools.cache(lambda size: json.loads(json.dumps(row.expected(size))))
    rounds = 1 if row.once else 3 * rounds if row.noisy and not quick else rounds
    results = {}
    for entrant in row.entrants.values():
        if entrant.role == "peer" and not peers:
            continue
        if entrant.needs and importlib.util.find_spec(entrant.needs) is None:
            progress(f"{row.name}: {entrant.name} sits out: {entrant.needs} is not installed")
            continue
        if entrant.free_threaded and free_threaded is None:
            progress(f"{row.name}: {entrant.name} sits out: it needs --free-threaded")
            continue
        size = entrant.size // QUICK_DIVISOR if quick else entrant.size
        if row.prepare:
            row.prepare(size)
        results[entrant.name] = {
            "role": entrant.role,
            "size": size,
            "capped": entrant.role == "peer" and entrant.size < row.size,
            "rounds": [],
            "error": None,
        }

    for round_number in range(1, rounds + 1):
        for name, result in results.items():
            if result["error"]:
                continue
            python = free_threaded if row.entrants[name].free_threaded else sys.executable
            try:
                outcome = run_trial(group, row.name, name, result["size"], python=python)
                if outcome["answer"] != expected(result["size"]):
                    raise TrialError(
                        f"wrong answer: {outcome['answer']}, not {expected(result['size'])}"
                    )
            except TrialError as error:
                result["error"] = str(error)
                shown = f"FAILED: {error}"
            else:
                result["rounds"].append(outcome["figures"])
                shown = format_figure(row.metric, outcome["figures"][row.metric])
            progress(f"{row.name} {round_number}/{rounds}: {name}: {shown}")

    for result in results.values():
        result["median"] = None if result["error"] else medians(result["rounds"])
    return {
        "name": row.name,
        "group": group,
        "description": row.description,
        "metric": row.metric,
        "entrants": results,
        "targets": [judge(target, results) for target in row.targets],
    }


def medians(rounds: list[dict]) -> dict:
    return {metric: statistics.median(each[metric] for each in rounds) for metric in rounds[0]}


def judge(target: Target, results: dict) -> dict:
    """Give a target its value and a verdict: met, missed, failed or not run."""
    rivals = [
        name
        for name, result in results.items()
        if name in target.against or (BEST_PEER in target.against and result["role"] == "peer")
    ]
    judged = {**vars(target), "rival": None, "value": None}
    if target.subject not in results or (target.against and not rivals):
        return {**judged, "verdict": "not run"}
    # A rival that failed might have been the best one.
    if any(results[name]["error"] for name in (target.subject, *rivals)):
        return {**judged, "verdict": "failed"}

    def figure(name):
        return results[name]["median"][target.metric]

    value = figure(target.subject)
    if rivals:
        judged["rival"] = (min if target.at_least is None else max)(rivals, key=figure)
        value /= figure(judged["rival"])
    met = value <= target.at_most if target.at_least is None else value >= target.at_least
    return {**judged, "value": value, "verdict": "met" if met else "missed"}


def progress(message: str):
    print(message, file=sys.stderr, flush=True)
