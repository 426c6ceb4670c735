"""Runs the code of the README and the manual, and checks their links and the reference."""

import ast
import inspect
import re
import runpy
import subprocess
import sys
import types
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


def test_the_first_example_of_the_readme_runs_as_pasted(tmp_path):
    (tmp_path / "example.py").write_text(BLOCK.search((ROOT / "README.md").read_text())[2])
    command = [sys.executable, "-W", "error", "example.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.stdout.split(), result.stderr) == (["(400,)", "(400,)", "(200,)"], "")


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
