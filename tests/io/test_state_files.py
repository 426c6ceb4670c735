"""Keeping a checkpoint in a file."""

import pytest

from aiodata import load_checkpoint, save_checkpoint


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder_from_any_working_folder(home, monkeypatch):
    save_checkpoint("~/run/state", b"saved")
    assert (home / "run/state").read_bytes() == b"saved"
    monkeypatch.chdir(home)
    assert load_checkpoint("~/run/state") == b"saved"


def test_a_state_in_a_folder_called_tilde_goes_on(home, tmp_path):
    save_checkpoint(tmp_path / "~/state", b"old")
    assert load_checkpoint("~/state") == b"old"
    save_checkpoint("~/state", b"new")
    assert load_checkpoint("~/state") == b"new"
    assert not home.exists()
