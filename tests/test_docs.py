"""Runs the code of the README and the manual, and checks their links and the reference."""

import ast
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

import aiodata

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    classes = (aiodata.Dataset, aiodata.DatasetIterator, aiodata.SyncDatasetIterator, aiodata.Inbox)
    methods = {name for cls in classes for name in dir(cls) if not name.startswith("_")}
    code = " ".join(re.findall(r"`([^`]*)`", (ROOT / "docs/reference.md").read_text()))
    assert {*aiodata.__all__, *methods} - set(re.findall(r"\w+", code)) == set()
