"""examples/train_images.py, on pictures whose class is their colour."""

import io
import re
import runpy
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import pytest

import aiodata

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_images.py"
STEP = re.compile(r"Step (\d+): (loss [\d.]+, pixels \w+)\n")
COUNTS = {"0-red": 200, "1-green": 40, "2-blue": 40}


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def encoded(pixels, mode="RGB", kind="JPEG", orientation=None):
    from PIL import Image

    (exif := Image.Exif())[0x0112] = orientation or 1
    image = Image.fromarray(pixels.astype(np.uint8)).convert(mode)
    image.save(file := io.BytesIO(), kind, **({"exif": exif} if orientation else {}))
    return file.getvalue()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Each class has a file that is cut short, and one that is empty."""
    folder, rng, samples = tmp_path_factory.mktemp("photos"), np.random.default_rng(0), []
    for label, (name, count) in enumerate(COUNTS.items()):
        (folder / name).mkdir()
        for number in range(count):
            data = encoded(rng.integers(100, size=(90, 120, 3)) + 150 * np.eye(3)[label])
            data = {3: data[:1500], 4: b""}.get(number, data)
            (folder / name / f"{number}.jpg").write_bytes(data)
            samples.append({"__key__": f"{name}/{number}", "jpg": data, "cls": label})
    shuffled = aiodata.Dataset.from_sequence(samples).global_shuffle(0)
    anyio.run(partial(aiodata.write_webdataset, suffix=".tar"), shuffled, folder / "part", 4)
    return folder


def test_grey_rotated_and_other_files_become_upright_rgb_and_corrupt_ones_fail(example):
    pixels = np.zeros((32, 64, 3))
    pixels[:16] = 255
    for data in (
        *(encoded(pixels, mode) for mode in ("RGB", "L", "CMYK")),
        encoded(pixels, "RGBA", "PNG"),
        encoded(np.rot90(pixels), orientation=6),
    ):
        assert np.abs(example["decode"](data) - pixels).mean() < 3
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3))
    for data in (b"", b"<html>", encoded(noise)[:1500], encoded(noise, orientation=6)[:1500]):
        with pytest.raises(OSError):
            example["decode"](data)


def test_classes_are_balanced_and_the_hold_out_is_never_drawn(example, photos):
    train, held_out, classes = example["from_folders"](f"{photos}/*/*")
    drawn = list(train.repeat(10))
    shares = [count / len(drawn) for count in Counter(each["cls"] for each in drawn).values()]
    assert (classes, shares) == (3, pytest.approx([1 / 3] * 3, abs=0.04))
    held = {each["path"] for each in held_out}
    assert len(held) == 28 and held.isdisjoint(each["path"] for each in drawn)


@pytest.mark.parametrize("files", ["*/*", "*.tar"])
def test_checkpoints_of_large_batches_take_kilobytes_and_resume(example, photos, files, caplog):
    args = example["arguments"]([f"{photos}/{files}", "unused", "--batch=32", "--shards=4"])
    with example["pipelines"](args)[0].open_sync() as it:
        for _ in range(12):
            assert next(it)["image"].shape == (32, 224, 224, 3)
            state = it.checkpoint()
            assert len(state) < 32_000
        expected = next(it)["image"]
    with example["pipelines"](args)[0].open_sync(resume=state) as it:
        assert (next(it)["image"] == expected).all()
    assert re.search(r"skipped an element from .*/[34]\b", caplog.text)


def test_it_is_killed_goes_on_with_the_same_steps_on_other_workers_and_validates(photos, tmp_path):
    def command(name, steps, workers):
        settings = f"--steps={steps}", f"--workers={workers}", "--side=24", "--batch=16"
        return [sys.executable, EXAMPLE, f"{photos}/*/*", tmp_path / name, *settings]

    with subprocess.Popen(command("stopped", 10**6, 1), stdout=subprocess.PIPE, text=True) as job:
        killed = ""
        try:
            while "Step 13:" not in killed:
                killed += (line := job.stdout.readline())
                assert line, killed
        finally:
            job.kill()
        killed += job.stdout.read()
    steps = int(STEP.findall(killed)[-1][0]) + 25
    resumed = subprocess.check_output(command("stopped", steps, 2), text=True)
    whole = subprocess.check_output(command("whole", steps, 1), text=True)

    assert "Resuming after step" in resumed
    assert {*STEP.findall(killed), *STEP.findall(resumed)} == set(STEP.findall(whole))
    right, count = map(int, re.search(r"Held out: (\d+) of (\d+)", resumed).groups())
    assert right == count >= 22
    assert max(map(int, re.findall(r"with (\d+) bytes", killed + resumed))) < 64_000
