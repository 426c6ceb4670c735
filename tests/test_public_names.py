"""The package imports each public name on first use."""

import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import aiodata


def test_every_exported_name_can_be_imported():
    assert all(getattr(aiodata, name) is not None for name in aiodata.__all__)
    with pytest.raises(AttributeError, match="read_xml"):
        aiodata.read_xml  # noqa: B018


def test_a_plain_pipeline_imports_no_heavy_library():
    source = """
        import sys
        from aiodata import Dataset
        list(Dataset.range(4).map(str).batch(2))
        heavy = "google.protobuf msgspec tqdm fsspec pyarrow torch ray redis trio".split()
        print([name for name in heavy if name in sys.modules])
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_type_checkers_see_the_names_that_are_exported():
    source = Path(aiodata.__file__).read_text()

    declared = re.findall(r"\b(\w+) as \1\b", source)

    assert sorted(declared) == sorted(aiodata.__all__)


def test_a_pipeline_of_windows_can_be_pickled_though_a_public_class_is_called_window():
    windows = pickle.loads(pickle.dumps(aiodata.Dataset.range(4).window(2)))

    assert [list(window) for window in windows] == [[0, 1], [2, 3]]
