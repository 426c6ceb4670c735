import sys
from types import SimpleNamespace

import pytest

from aiodata.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments, status=0):
        found = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert found == status, err
        if status:
            assert err.splitlines()[-1].startswith("aiodata: ") and "Traceback" not in err
        return SimpleNamespace(lines=out.splitlines(), err=err)

    return run
