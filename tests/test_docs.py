"""Runs the code of the README and the manual, and checks their links and the reference."""

import ast
import inspect
import json
import re
import runpy
import sqlite3
import subprocess
import sys
import time
import types
from contextlib import closing, suppress
from pathlib import Path

import pytest

import aiodata

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?ms)^(?:<!-- (heavy|not run) -->\n+)?```python\n(.*?)^```")


def runs():
    for page in PAGES:
        marks = {mark for mark, _ in BLOCK.findall(page.read_text())}
        if "" in marks:
            yield pytest.param(page, {""}, id=page.name)
        if "heavy" in marks:
            heavy = pytest.mark.heavy
            yield pytest.param(page, {"", "heavy"}, id=f"{page.name}-all", marks=heavy)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # torchdata 0.11 calls it
@pytest.mark.parametrize(("page", "marks"), list(runs()))
async def test_the_code_runs(page, marks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
    text = page.read_text()
    for block in BLOCK.finditer(text):
        if (block[1] or "") in marks:
            source = "\n" * text.count("\n", 0, block.start(2)) + block[2]
            code = compile(source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(result := eval(code, vars(module))):
                await result


def readme_example(number, folder):
    """The command that runs it as it was pasted."""
    (folder / "example.py").write_text(BLOCK.findall((ROOT / "README.md").read_text())[number][1])
    return [sys.executable, "-W", "error", "example.py"]


def test_the_trainer_of_the_readme_runs_as_pasted(tmp_path):
    command = readme_example(0, tmp_path)
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.stdout.splitlines(), result.stderr) == (["(64, 32, 32, 3)"] * 16, "")


def test_the_service_of_the_readme_keeps_an_open_window_across_a_kill(tmp_path):
    command = readme_example(1, tmp_path)

    def counts():
        with closing(sqlite3.connect(tmp_path / "stats.db")) as db:
            with suppress(sqlite3.OperationalError):  # the service has not made the table yet
                return db.execute("select start, value from counts order by start").fetchall()
        return []

    for times, expected in (((5, 61), [(0, 1)]), ((70, 125), [(0, 1), (60, 2)])):
        with (tmp_path / "clicks.log").open("a") as log:
            log.writelines(json.dumps({"user": "ada", "time": t}) + "\n" for t in times)
        with subprocess.Popen(command, cwd=tmp_path) as service:
            try:
                while len(counts()) < len(expected) and service.poll() is None:
                    time.sleep(0.02)  # another process commits, so there is no event to wait on
            finally:
                service.kill()
        assert counts() == expected


async def test_the_first_batch_job_can_be_run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = BLOCK.search((ROOT / "docs/batch-inference.md").read_text())[2]
    code = compile(source, "job", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for _ in range(2):
        await eval(code, job := {})
        assert len(job["paths"]) == 3


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    for path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_public_name():
    generated = "".join(runpy.run_path(ROOT / "docs/api_pages.py")["pages"]().values())
    listed = re.findall(r"(?m)^\.\. auto\w+:: ([\w.]+)", generated)
    constants = re.findall(r"`([A-Z_]+)`", (ROOT / "docs/reference.md").read_text())

    methods = [f"Dataset.{name}" for name in dir(aiodata.Dataset) if not name.startswith("_")]
    files = (ROOT / "aiodata/integrations").rglob("*.py")
    exporting = [file.relative_to(ROOT) for file in files if "\n__all__" in file.read_text()]
    modules = [".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in exporting]
    assert {*aiodata.__all__, *methods, *modules, "aiodata.testing"} == {*listed, *constants}
