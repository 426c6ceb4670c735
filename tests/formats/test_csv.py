import csv
import datetime
import io
from collections import UserDict
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

import aiodata
from aiodata import AiodataWarning
from aiodata.formats.csv.reader import Csv
from aiodata.formats.csv.writer import CsvEncoder
from support.files import read, read_every_way, write

TYPES = (("n", int), ("price", float))
ROWS = [{"item": "thé", "n": 1200, "price": 2.5}, {"item": "a b", "n": None, "price": 1234.5}]
CLEAN = "item,n,price\nthé,1200,2.5\na b,,1234.5\n"


@pytest.fixture
def rows_of(tmp_path):
    def rows_of(data, name="a.csv", **arguments):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_every_way(tmp_path / name, Csv(**arguments))

    return rows_of


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("n,price", "N,Price"),
        CLEAN.replace("2.5", "２．５"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n"),
        "\n,,\n" + CLEAN.replace("\n", "\n\n \n") + ",,\n,,\n",
        "# made by a tool, today\n" + CLEAN,
        "Stock list\n" + CLEAN,
        "Stock list,,\n# by nobody,,\n,,\n" + CLEAN,
        "Stock list, 2024\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Stock, at last;;\nitem;n;price\nthé;1.200;2,5\na b;;1.234,5\n",
        'item,n,price\n"thé","1,200",2.5\na b, ,"1,234.5"\n',
        'item,n,price\nthé,1 200,"2,5"\na b,,"1\u202f234,50"\n',
    ],
)
def test_files_as_people_save_them_give_the_same_rows(rows_of, data):
    assert rows_of(data, types=TYPES) == ROWS


@pytest.mark.parametrize(
    "top", ["Stock list\n", "Stock list,,\nsecond line\n\n", "Stock list, 2024\n\n"]
)
def test_a_title_is_found_without_the_help_of_types(rows_of, top):
    assert rows_of(top + "a,b,c\n1,2,3\n") == [{"a": "1", "b": "2", "c": "3"}]


def test_a_quoted_field_keeps_its_own_line_ends(rows_of):
    rows = rows_of('a,b\r\n"1\n2\r\n\r""3\r",x\r\n"",""\r\n')
    assert rows == [{"a": '1\n2\r\n\r"3\r', "b": "x"}, {"a": "", "b": ""}]


def test_a_field_may_be_larger_than_the_csv_modules_own_limit(tmp_path):
    (tmp_path / "a").write_text('a,b\n"' + "x\n" * 200_000 + '",1\n')
    assert read(tmp_path / "a", Csv()) == [{"a": "x\n" * 200_000, "b": "1"}]


def test_an_unnamed_index_column_is_not_a_title(rows_of):
    assert rows_of(",a\nx,y\nz,w\n") == [{"": "x", "a": "y"}, {"": "z", "a": "w"}]


@pytest.mark.parametrize(
    ("row", "cause", "argument"),
    [
        (b"1", "1 fields", "allow_ragged=True"),
        (b"1,2,3", "3 fields", "allow_ragged=True"),
        (b'"1"x,2', "out of place", "quoting=False"),
        (b'"1,2', "never closed", "quoting=False"),
        (b"caf\xe9,2", "0xe9", "encoding="),
        (b"1,x", "'x' is not a number", "types="),
        (b"1,1e999", "too large for a float", "Decimal"),
        (b'"a\\"b",2', "out of place", "escapechar="),
        (b"1,1_0", "not a number", "types="),
        (b'1,"1,234"', "may be 1234 or 1.234", "decimal="),
        (b"1," + b"2" * 50, "larger than", "max_record_bytes="),
    ],
)
def test_a_bad_row_names_its_line_cause_and_cure_and_costs_only_itself(
    rows_of, row, cause, argument
):
    data = b'a,b\n"x\ny",1\n' + row + b"\nz,3\n"
    before, damage, after = rows_of(data, types=(("b", float),), max_record_bytes=40)
    assert (before, after) == ({"a": "x\ny", "b": 1}, {"a": "z", "b": 3})
    assert "a.csv, line 4: " in str(damage) and cause in str(damage) and argument in str(damage)


def test_a_header_narrower_than_the_rows_is_not_taken_for_a_title(rows_of):
    assert all("3 fields" in str(item) for item in rows_of("a,b\nx,y,z\nu,v,w\n"))


def test_quotes_that_stay_open_on_every_line_are_not_parsed_again_for_each(tmp_path):
    (tmp_path / "a").write_text("a,b\n" + ('x","' + "y" * 200 + "\n") * 20_000 + "1,2\n")
    *damages, row = read(tmp_path / "a", Csv())
    assert (len(damages), row) == (20_000, {"a": "1", "b": "2"})


def test_an_open_quote_cannot_swallow_more_than_the_limit(rows_of):
    row, damage = rows_of('a,b\n1,2\n"' + "x,y\n" * 30, max_record_bytes=40)
    assert row == {"a": "1", "b": "2"}
    assert "line 3" in str(damage)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ("\na,b,a\n1,2,3\n", {}, r"line 2: .*duplicate.*'a'.*column_names="),
        ("a,b;c\n1,2;3\n", {}, r"line 1: .*delimiter=',' or delimiter=';'"),
        ("name\nSmith, Al\nDoe, Jo\n", {}, "line 1: .*skip_rows=1.* skip_rows=0"),
        ("tags\nred\nblue;green\nx;y\nz\n", {}, "line 1: .*skip_rows=2"),
        ("tags\nred|blue\ncat|dog\n", {}, "line 1: .*skip_rows=1.* skip_rows=0"),
        ("a,b\n1,2\n", {"types": (("c", int),)}, r"types names \['c'\]"),
        (b"caf\xe9,b\n1,2\n", {}, "line 1: .*encoding="),
        (b"PK\x03\x04....", {}, "Excel"),
    ],
)
def test_a_file_that_is_ambiguous_as_a_whole_raises(rows_of, data, arguments, message):
    with pytest.raises(ValueError, match=message):
        rows_of(data, **arguments)


@pytest.mark.parametrize(
    ("data", "arguments", "rows"),
    [
        ("a,a\n1,2\n", {"column_names": ("x", "y")}, [("1", "2")]),
        ("1,2\n", {"column_names": ("x", "y"), "header": False}, [("1", "2")]),
        ("p,q\nx,y\n1,2\n", {"skip_rows": 1}, [("1", "2")]),
        ("x,y\n1\n1,2,3\n", {"allow_ragged": True}, [("1", None), ("1", "2")]),
        ('x\ty\n"1\t2"x\n', {"quoting": False}, [('"1', '2"x')]),
        ("x y\n1 2\n", {"delimiter": " "}, [("1", "2")]),
        ("x,y\nNA,NA\n", {"null_values": ("NA",), "types": (("x", int),)}, [(None, None)]),
        ("x;y\na;1.234\n", {"decimal": ",", "types": (("y", float),)}, [("a", 1234.0)]),
        ("x;y\na;1.234\n", {"decimal": ".", "types": (("y", float),)}, [("a", 1.234)]),
        ("x,y\na,1.234\n", {"types": (("y", float),)}, [("a", 1.234)]),
        ("x,y\nFALSE,0.10\n", {"types": (("x", bool), ("y", Decimal))}, [(False, Decimal("0.1"))]),
        ("x,y\n-9007199254740993,3.0\n", {"types": (("x", int), ("y", int))}, [(-(2**53) - 1, 3)]),
        (b"x,y\n\xe9,2\n", {"encoding": "cp1252"}, [("é", "2")]),
        ("", {}, []),
        ("x,y", {}, []),
    ],
)
def test_arguments_settle_what_the_file_leaves_open(rows_of, data, arguments, rows):
    assert rows_of(data, **arguments) == [{"x": x, "y": y} for x, y in rows]


def test_a_point_among_semicolons_is_not_guessed_at(rows_of):
    (damage,) = rows_of("x;y\na;1.234\n", types=(("y", float),))
    assert "decimal=" in str(damage)


def test_a_lone_column_keeps_its_decimal_commas(rows_of):
    assert rows_of("x\n1,5\n2\n", types=(("x", float),)) == [{"x": 1.5}, {"x": 2.0}]


def test_a_function_converts_a_column(rows_of):
    types = (("day", datetime.date.fromisoformat),)
    row, damage = rows_of("day,b\n2024-01-02,x\nsoon,y\n", types=types)
    assert row["day"] == datetime.date(2024, 1, 2)
    assert "column 'day'" in str(damage)


def test_numpy_values_are_written_plainly(tmp_path):
    row = {"a": np.float32(0.1), "b": np.int64(3), "c": np.arange(2), "d": None, "e": np.array(1)}
    write(tmp_path / "a", CsvEncoder(None, ",", escape_formulas=False), [row])
    assert (tmp_path / "a").read_bytes() == b'a,b,c,d,e\r\n0.1,3,"[0,1]",,1\r\n'


async def test_formulas_stay_text_for_a_spreadsheet_and_are_counted(tmp_path):
    formulas = ["=1+1", " @x", "-1+cmd", "\t=1", "＝1", b"+A1", Path("=x")]
    harmless = [-3, "-3", "+1.5e3", "-1 234", Decimal(-1), "-", "a=b"]
    rows = aiodata.Dataset.from_sequence([{"=a": cell} for cell in formulas + harmless])

    async def cells(name, **settings):
        (path,) = await aiodata.write_csv(rows, tmp_path / name, **settings)
        return [cell for (cell,) in csv.reader(io.StringIO(Path(path).read_bytes().decode()))]

    exact = ["=a", *(c.decode() if isinstance(c, bytes) else str(c) for c in formulas + harmless)]
    assert await cells("a", escape_formulas=False) == exact
    with pytest.warns(AiodataWarning, match="in front: 8; .*escape_formulas=False"):
        assert await cells("b") == ["'" + cell for cell in exact[:8]] + exact[8:]
    assert (await cells("c", escape_formulas=False, bom=True))[0].startswith("\ufeff")


def test_a_row_with_other_keys_is_refused_unless_the_columns_allow_it(tmp_path):
    rows = [{"a": 1}, {"b": 2}]
    with pytest.raises(ValueError, match="columns="):
        write(tmp_path / "a", CsvEncoder(None, ",", escape_formulas=False), rows)
    write(tmp_path / "a", CsvEncoder(("a", "b"), ",", escape_formulas=False), rows)
    assert (tmp_path / "a").read_bytes() == b"a,b\r\n1,\r\n,2\r\n"


@pytest.fixture
def public(tmp_path):
    def public(text, **arguments):
        (tmp_path / "a.csv").write_text(text)
        return list(aiodata.read_csv(tmp_path / "a.csv", **arguments))

    return public


@pytest.mark.parametrize(
    "top", ["Our staff\n", "Our staff,\n", "Staff\n\n", "Staff,\n,\n", "# staff\n", "\n"]
)
def test_a_plain_title_above_a_table_of_text_is_skipped(public, top, caplog):
    assert public(top + "name,city\nAl,Rome\n") == [{"name": "Al", "city": "Rome"}]
    assert not caplog.records


@pytest.mark.parametrize("top", ["staff\n", "||\n", "Staff||\n"])
def test_a_header_that_stands_out_settles_what_is_above_it(public, top):
    assert public(top + "name|age|x\nAl|30|y\n") == [{"name": "Al", "age": "30", "x": "y"}]


@pytest.mark.parametrize(
    "text",
    [
        "Tags\nred;blue\ngreen;black\n",
        "Product tags\nred|blue\ngreen|black\n",
        "Name\nSmith,Al\nDoe,Jo\n",
        ",,\nOslo,NO,7\nBern,CH,3\n",
        ",\nOslo,NO\nBern,CH\n",
        "city,,\nOslo,NO,7\nBern,CH,3\n",
    ],
)
def test_a_line_that_may_be_the_header_is_not_taken_for_a_title(public, text):
    with pytest.raises(ValueError, match=r"line 1: .*skip_rows=1.*skip_rows=0.*header=False"):
        public(text)


@pytest.mark.parametrize(
    "text", ["1,2,tea\n2,1,rice\n", "1,1,tea\n2,1,rice\n", "2024-01-01,a,b\n2024-01-02,c,d\n"]
)
def test_a_first_row_that_looks_like_data_is_not_taken_for_a_header(public, text):
    for arguments in ({}, {"column_names": ["a", "b", "c"]}):
        with pytest.raises(ValueError, match="header=False.*header=True"):
            public(text, **arguments)
    assert len(public(text, header=False, column_names=["a", "b", "c"])) == 2
    assert len(public(text, header=True, column_names=["a", "b", "c"])) == 1


@pytest.mark.parametrize(
    "header", ["0,1,2", ",0,1", "id,2020,2021", "2020,2021,2022", "1st,2nd,3rd"]
)
def test_a_header_may_hold_figures(public, header):
    assert len(public(header + "\n5,1.5,7\n6,2.5,8\n")) == 2


def test_remarks_are_skipped_on_request_but_not_inside_a_cell(rows_of, public):
    text = '# a "quote, b\nx,y\n#\n1,"a\n# b"\n# it\'s "open\n2,#c\n# end'
    assert rows_of(text, comment="#") == [{"x": "1", "y": "a\n# b"}, {"x": "2", "y": "#c"}]
    assert public("x\n1\n// b\n2\n", comment="//") == [{"x": "1"}, {"x": "2"}]
    with pytest.raises(ValueError, match="line 3: .*comment='#'"):
        public("x,y\n1,2\n# later\n3,4\n")


def test_a_single_column_may_hold_delimiters(rows_of):
    rows = rows_of("tags\nred|blue\ncat|dog\n", skip_rows=0, delimiter=",")
    assert rows == [{"tags": "red|blue"}, {"tags": "cat|dog"}]


@pytest.mark.parametrize(
    ("data", "arguments", "rows"),
    [
        (",\nx,y\n,\n\n1,2\n,\n", {}, [("", ""), ("1", "2"), ("", "")]),
        ("x,y\n,\n", {"types": (("x", int),)}, [(None, "")]),
        ("\t\n1\t2\n", {"header": False, "column_names": ("x", "y")}, [("", ""), ("1", "2")]),
        (",\n", {"header": False, "column_names": ("x", "y")}, [("", "")]),
        ("x\n1\n\n2\n", {"types": (("x", int),)}, [(1,), (None,), (2,)]),
    ],
)
def test_rows_of_empty_cells_can_be_kept(rows_of, data, arguments, rows):
    found = rows_of(data, keep_empty_rows=True, **arguments)
    assert [tuple(row.values()) for row in found] == rows


@pytest.mark.parametrize("top", ["Our staff\n\n", "# today\n# by us\n"])
def test_a_title_above_a_single_column_is_not_taken_for_its_header(public, top):
    with pytest.raises(ValueError, match="skip_rows=2"):
        public(top + "name\nAl\n")
    assert public(top + "name\nAl\n", skip_rows=2) == [{"name": "Al"}]


@pytest.mark.parametrize("text", ["x,y\n1,2\n,\n3,4\n", "x\n1\n\n3\n"])
def test_a_row_of_empty_cells_among_others_is_not_guessed_at(public, text):
    with pytest.raises(ValueError, match="line 3: .*keep_empty_rows=True.*keep_empty_rows=False"):
        public(text, types={"x": int})
    assert [len(public(text, keep_empty_rows=keep)) for keep in (False, True)] == [2, 3]


def test_rows_of_empty_cells_at_the_end_are_skipped_with_a_word(public):
    with pytest.warns(AiodataWarning, match="line 4: .*keep_empty_rows=True") as caught:
        assert len(public("x,y\n\n1,2\n,\n,\n")) == 1
    assert len(caught) == 1


def test_sparks_escapes_are_undone_and_other_backslashes_stay(rows_of):
    data = 'x;y\n"say \\"a;b\\"";C:\\dir\\\n"a\\\\\n\\"";"\\\\"\n'
    assert rows_of(data, escapechar="\\") == [
        {"x": 'say "a;b"', "y": "C:\\dir\\"},
        {"x": 'a\\\n"', "y": "\\"},
    ]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE])
def test_what_the_csv_module_escaped_comes_back(rows_of, quoting):
    cells = ['"', "a,b", "a\nb", "\\", "\\n", 'a\\"']
    output = io.StringIO()
    writer = csv.writer(output, quoting=quoting, escapechar="\\", doublequote=False)
    writer.writerows([["x", "y"], *[[cell, cell] for cell in cells]])
    rows = rows_of(output.getvalue(), escapechar="\\", quoting=quoting != csv.QUOTE_NONE)
    assert rows == [{"x": cell, "y": cell} for cell in cells]


def test_a_space_inside_a_quoted_name_does_not_strip_the_cells(rows_of):
    assert rows_of('"city, state",x\na, b\n') == [{"city, state": "a", "x": " b"}]


def test_a_name_that_starts_with_a_space_does_not_strip_the_cells(tmp_path):
    write(tmp_path / "a", CsvEncoder(None, ",", escape_formulas=False), [{"x": "a", " y": " b"}])
    assert read(tmp_path / "a", Csv()) == [{"x": "a", "y": " b"}]


def test_a_cell_holds_the_value_and_not_its_repr(tmp_path):
    row = {"a": bytearray(b"x"), "b": UserDict(k=1), "c": np.array(b"y"), "d": np.ma.masked}
    write(tmp_path / "a", CsvEncoder(None, ",", escape_formulas=False), [row])
    assert read(tmp_path / "a", Csv()) == [{"a": "x", "b": '{"k":1}', "c": "y", "d": ""}]
    with pytest.raises(TypeError, match="no text of its own"):
        write(tmp_path / "b", CsvEncoder(None, ",", escape_formulas=False), [{"a": iter([1])}])
