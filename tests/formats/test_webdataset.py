import io
import random
import tarfile

import numpy as np
import pytest

import aiodata
from aiodata.errors import DataLossError
from aiodata.formats.webdataset import WebDataset, WebDatasetEncoder
from support.files import outline, read, read_every_way, write

SAMPLES = [{"__key__": f"s{i}", "cls": b"%d" % i, "jpg": b"J" * 9} for i in range(4)]
SIZES = (100, 1500)


def archive(members, style=tarfile.PAX_FORMAT):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=style) as tar:
        for name, data, *kind in members:
            info = tarfile.TarInfo(name)
            info.size, info.type = len(data), kind[0] if kind else tarfile.REGTYPE
            tar.addfile(info, io.BytesIO(data))
    return output.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tar"


@pytest.mark.parametrize("style", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_group_by_stem_and_strays_are_passed_over(path, style):
    key = "v1.0/" + "é" * 40 + "/" + "x" * 60
    members = [
        ("v1.0", b"", tarfile.DIRTYPE),
        (f"{key}.JPG", b"1"),
        ("v1.0/._x.jpg", b"resource fork"),
        ("README", b"no extension"),
        (f"{key}.seg.png", b""),
        ("b.txt", b"3" * 512),
    ]
    path.write_bytes(archive(members, style) * 2)
    samples = [{"__key__": key, "jpg": b"1", "seg.png": b""}, {"__key__": "b", "txt": b"3" * 512}]
    assert read_every_way(path, WebDataset(), SIZES) == samples * 2


def test_an_archive_cut_anywhere_never_gives_a_partial_sample(path):
    write(path, WebDatasetEncoder(), SAMPLES)
    data = path.read_bytes()
    for size in range(0, 4 * 2048 + 512, 128):
        path.write_bytes(data[:size])
        *samples, damage = read(path, WebDataset())
        assert samples == SAMPLES[: max(size - 512, 0) // 2048]
        assert isinstance(damage, DataLossError)


@pytest.mark.parametrize("member", range(8))
def test_a_damaged_header_costs_its_own_sample(path, member):
    write(path, WebDatasetEncoder(), SAMPLES)
    data = bytearray(path.read_bytes())
    data[member * 1024 + 140] ^= 1
    path.write_bytes(data)
    items = read_every_way(path, WebDataset(), SIZES)
    assert items.pop(member // 2).offset == member * 1024
    assert items == SAMPLES[: member // 2] + SAMPLES[member // 2 + 1 :]


@pytest.mark.parametrize("size", [512, 1536, 2048])
@pytest.mark.parametrize("member", [2, 3])
def test_a_zeroed_stretch_is_damage_and_gives_no_partial_sample(path, member, size):
    write(path, WebDatasetEncoder(), SAMPLES)
    data = bytearray(path.read_bytes())
    data[member * 1024 : member * 1024 + size] = bytes(size)
    path.write_bytes(data)
    items = read_every_way(path, WebDataset(), SIZES)
    samples = [item for item in items if isinstance(item, dict)]
    assert len(items) == len(samples) + 1
    assert all(sample in SAMPLES for sample in samples) and samples[-1] == SAMPLES[-1]


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        (("b.x", b"2"), "twice"),
        (("b.y", b"", tarfile.LNKTYPE), "hard link"),
        (("b.y", bytes(100)), "max_record_bytes"),
    ],
)
def test_a_sample_that_cannot_be_read_whole_is_refused_whole(path, member, cause):
    path.write_bytes(archive([("a.x", b"0"), ("b.x", b"1"), member, ("b.z", b""), ("c.x", b"3")]))
    a, damage, c = read_every_way(path, WebDataset(max_record_bytes=100), SIZES)
    assert (a, c) == ({"__key__": "a", "x": b"0"}, {"__key__": "c", "x": b"3"})
    assert cause in str(damage)
    assert isinstance(damage, DataLossError) == (cause != "hard link")


def test_values_are_encoded_by_type_and_extension(path):
    sample = {"txt": "é", "cls": np.int64(3), "json": {"a": [1]}, "npy": np.arange(3)}
    write(path, WebDatasetEncoder(), [sample])
    with tarfile.open(path) as tar:
        files = {info.name: tar.extractfile(info).read() for info in tar}
    assert np.load(io.BytesIO(files.pop("000000000.npy"))).tolist() == [0, 1, 2]
    assert list(files.values()) == ["é".encode(), b"3", b'{"a":[1]}']


@pytest.mark.parametrize(
    "samples",
    [
        [{"__key__": "a.b", "x": b""}],
        [{"__key__": "a", "x": b""}, {"__key__": "a", "y": b""}],
        [{"__key__": "a"}],
        [{"x": b"", "X": b""}],
        [{"x": [1]}],
    ],
)
def test_samples_that_would_not_read_back_are_refused(path, samples):
    with pytest.raises((ValueError, TypeError), match="key|extension"):
        write(path, WebDatasetEncoder(), samples)


@pytest.mark.parametrize("names", ["0.jpg 1.cls 0.cls 1.jpg", "0.cls 1.cls 0.jpg 1.jpg"])
def test_samples_whose_files_lie_apart_are_refused_and_not_skipped(path, names):
    path.write_bytes(archive([(name, b"x") for name in names.split()]))
    with pytest.raises(ValueError, match="'0' are not next to .* --sort=name"):
        next(iter(aiodata.read_webdataset(path).ignore_errors()))


@pytest.mark.parametrize(
    "padded", [(False, False, False), (False, True, True), (True, False, True)]
)
def test_archives_may_be_joined_without_padding(path, padded):
    whole = [archive([(f"{n}.cls", b"1"), (f"{n}.jpg", b"2")]) for n in range(3)]
    path.write_bytes(b"".join(t if pad else t[:3072] for t, pad in zip(whole, padded, strict=True)))
    samples = [{"__key__": str(n), "cls": b"1", "jpg": b"2"} for n in range(3)]
    assert read_every_way(path, WebDataset(), SIZES) == samples


def test_whole_samples_may_share_a_key(path, caplog):
    path.write_bytes(archive([("0.jpg", b""), ("1.jpg", b""), ("0.jpg", b""), ("0.cls", b"")]))
    assert len(read(path, WebDataset())) == 3
    assert not caplog.records


def test_a_header_with_a_signed_checksum_is_sound(path):
    data = bytearray(archive([("é.txt", b"1")], tarfile.USTAR_FORMAT))
    data[148:156] = b"%06o\0 " % (int(data[148:154], 8) - 2 * 256)
    path.write_bytes(data)
    assert read(path, WebDataset()) == [{"__key__": "é", "txt": b"1"}]


def test_keys_and_scalars_are_written_as_their_values(path):
    write(path, WebDatasetEncoder(), [{"__key__": b"a", "x": np.array(b"1"), "y": np.array(2)}])
    assert read(path, WebDataset()) == [{"__key__": "a", "x": b"1", "y": b"2"}]


@pytest.mark.parametrize("value", [[1, "a"], np.ma.array([1, 2], mask=[0, 1])])
def test_values_that_npy_would_change_are_refused(path, value):
    with pytest.raises(ValueError, match="would change"):
        write(path, WebDatasetEncoder(), [{"npy": value}])


@pytest.mark.parametrize("seed", range(60))
def test_the_quick_way_through_plain_files_changes_nothing(path, seed, monkeypatch):
    draw = random.Random(seed)
    style = draw.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    with tarfile.open(path, "w", format=style) as tar:
        for i in range(40):
            if i % 3 == 0:
                folder = draw.choice(["", "", "", "", "", "é/", "__x__/", "d" * 99 + "/"])
            info = tarfile.TarInfo(f"{folder}{i // 3}{draw.choice(['.a', '.B', '.c.d', '.e', ''])}")
            info.size, info.mtime = draw.choice([0, 1, 512, 700]), draw.choice([1, 1.7e9 + i / 7])
            tar.addfile(info, io.BytesIO(draw.randbytes(info.size)))
    data = bytearray(path.read_bytes())
    for _ in range(seed % 4):
        data[512 * draw.randrange(len(data) // 512) + draw.randrange(160)] ^= 1 << draw.randrange(8)
    path.write_bytes(data)
    quick = read_every_way(path, WebDataset(1300), [3000])
    monkeypatch.setattr("aiodata.formats.tar.plain_files", lambda *_: ())
    assert outline(quick) == outline(read(path, WebDataset(1300)))
