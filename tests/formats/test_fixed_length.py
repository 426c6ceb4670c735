import pytest

from aiodata.errors import DataLossError
from aiodata.formats.fixed_length import FixedLength
from support.files import read_every_way


@pytest.mark.parametrize(
    ("data", "records", "damaged_at"),
    [
        (b"HaabbFFF", [b"aa", b"bb"], None),
        (b"HFFF", [], None),
        (b"HaabFFF", [b"aa"], 3),
        (b"HFF", [], 1),
        (b"", [], 0),
    ],
)
def test_header_and_footer_are_dropped_and_a_remainder_is_damage(
    tmp_path, data, records, damaged_at
):
    (tmp_path / "a").write_bytes(data)
    items = read_every_way(tmp_path / "a", FixedLength(2, header_bytes=1, footer_bytes=3))
    if damaged_at is not None:
        damage = items.pop()
        assert isinstance(damage, DataLossError) and damage.offset == damaged_at
    assert items == records


@pytest.mark.parametrize("args", [(0,), (2, -1), (2, 0, -1), (1 << 40,)])
def test_impossible_sizes_are_refused(args):
    with pytest.raises(ValueError, match="_bytes must be"):
        FixedLength(*args)
