import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from ganinverse.reading import is_sensor_table, read_array, read_sensors, tables

EXPECTED_VALUES = [[0.5, -2.25, 3.0], [1234.5, 0.001, 6.0]]


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="data.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_text


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-2.25,3\n1234.5,0.001,6",
        "0,5;-2,25;3\n1234,5;0,001;6\n",
        "0,5\t-2,25\t3\t\n1234,5\t0,001\t6\t\n",
        "0,5 -2,25 3\n1234,5 0,001 6\n",
        "  0.5   -2.25 3\n1234.5 0.001 6\n",
        "0.5,\t-2.25,\t3\r1234.5,\t0.001,\t6\r",
        "\ufeff0.5, -2.25, 3\r\n1234.5, 0.001, 6\r\n",
        "\ufeffRun 7, 4 May;;;\r\n\r\na;b;c;\r\n0,5;-2,25;3;\r\n1234,5;0,001;6;;\r\n;;;\r\n",
        "Run number 7\nSamples,2\na,b,c\n0.5,-2.25,3\n\n  \n1234.5,0.001,6\n",
        "# a b c\n0.5 -2.25 3 # first\n% 9 9 9\n1234.5 0.001 6\n",
        '"0,5","-2,25","3"\n"1234,5","0,001","6"\n',
        "sep=;\n0,5;\N{MINUS SIGN}2,25;3\n1\xa0234,5;0,001;6\n",
        "5.0D-01 -2.25d0 3.\n1.2345D+03 1E-3 +6\n",
        ",0,1,2\n0,0.5,-2.25,3\n1,1234.5,0.001,6\n",
        "Index,a,b,c\n1,0.5,-2.25,3\n2,1234.5,0.001,6\n",
    ],
)
def test_format_variants_give_the_same_values(write_file, text):
    array = read_array(write_file(text, "DATA.CSV"))
    assert array.dtype == np.float64
    assert array.tolist() == EXPECTED_VALUES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        (",2.5,3\n4,,6\n7,8,\n", [[nan, 2.5, 3], [4, nan, 6], [7, 8, nan]]),
        ("\t2.5\t3\n4\t\t6\n", [[nan, 2.5, 3], [4, nan, 6]]),
        ("NA,NaN\n#N/A,2\nn/a,inf\n", [[nan, nan], [nan, 2], [nan, np.inf]]),
        ("a,b,c\n5,2,\n3,4,\n", [[5, 2, nan], [3, 4, nan]]),
        ("T (K)\n1.5\nNA\n2\n", [1.5, nan, 2]),
        ('""\n1.5\n""\n2\n""\n', [nan, 1.5, nan, 2, nan]),
        ('Title\n""\nvalue\n1.5\n2\n', [1.5, 2]),
        ("1.5\r\r\n2\r\r\n3\r\r\n", [1.5, 2, 3]),
        ("1,5\n2\n-3,25\n", [1.5, 2, -3.25]),
        ("a,b\n5,7\n3,4\n", [[5, 7], [3, 4]]),
        ("293,150;294,200\n", [293.15, 294.2]),
    ],
)
def test_values_keep_their_indices(write_file, text, expected):
    assert_array_equal(read_array(write_file(text)), np.array(expected, float), strict=True)


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("1,234\n5,678\n", "Line 1 has '1,234'.*decimal=", {"decimal": ","}, [1.234, 5.678]),
        ("7,234\n5,678\n", "decimal=", {"decimal": "."}, [[7, 234], [5, 678]]),
        ("987\n1,234\n", "Line 2 has '1,234'", {"decimal": ".", "delimiter": " "}, [987, 1234]),
        ("1.234;987\n", "'1.234'.*decimal=", {"decimal": ","}, [1234, 987]),
        ("1.234,5;0,5\n", 'line 1, column 1.*decimal=","', {"decimal": ","}, [1234.5, 0.5]),
        ("0,1,2\n.5,7,8\n", "Line 1.*skip_rows=1", {"skip_rows": 1}, [0.5, 7, 8]),
        ("0,1,2\n.5,7,8\n", "skip_rows=0", {"skip_rows": 0}, [[0, 1, 2], [0.5, 7, 8]]),
        ("0\n0.5\n1.5\n", "skip_rows=1", {"skip_rows": 1}, [0.5, 1.5]),
        ("1,.5\n2,7\n3,8\n", "skip_columns=1", {"skip_columns": 1}, [0.5, 7, 8]),
        ("k,T (K)\n1,.5\n2,7\n3,8\n", "skip_columns", {"columns": "t"}, [0.5, 7, 8]),
        (",.1,.2,.3\n2,7,7,7\n4,7,7,7\n6,7,7,7\n", "coordinates",
         {"skip_rows": 1, "skip_columns": 1}, np.full((3, 3), 7)),
        ("1.5\n\n2\n3\n", "Line 2.*empty_rows=", {"empty_rows": "missing"}, [1.5, nan, 2, 3]),
        ("1.5\n\n2\n3\n", "Line 2", {"empty_rows": "skip"}, [1.5, 2, 3]),
        ('Title\n""\n1.5\n2\n', "Line 2", {"empty_rows": "missing"}, [nan, 1.5, 2]),
        ("a,1.5\nb,2\n", "line 1, column 1.*'a'.*columns=", {"columns": 2}, [1.5, 2]),
        ("2 3\n5 6 7\n", "line 1 has 2 cells.*skip_rows=", {"skip_rows": 1}, [5, 6, 7]),
    ],
)  # fmt: skip
def test_an_ambiguous_file_names_the_keyword_that_resolves_it(
    write_file, text, message, options, expected
):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read_array(write_file(text))
    assert_array_equal(read_array(write_file(text), **options), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", "rows of numbers"),
        ("4,5,6\n7,8,9\n1", "line 3 has 1 cells"),
        ("4 5 6\n7 8\n1 2 3\n", "line 2 has 2 cells"),
        ("oops,5,6\n7,8,9\n", "line 1, column 1"),
        ("ca. 1.5\n2\n3\n", "line"),
        ("1\uff0e5\n2\n3\n", "line 1"),
        ("(1.5)\n2\n3\n", "line 1"),
        ("#DIV/0!\n2\n3\n", "line 1"),
        ("0,5;1.125\n", "line 1, column 2"),
        ("1.5,2\n1_0,3\n", "line 2"),
        ("1.5,2\n3,4\nTotal,6\n", "line 3"),
    ],
)
def test_invalid_cells_raise(write_file, text, message):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read_array(write_file(text))


def test_a_row_of_empty_cells(write_file):
    path = write_file("1.5,2\n,\n3,4\n")
    with pytest.raises(ValueError, match=r"Line 2.*empty_rows="):
        read_array(path)
    assert read_array(path, empty_rows="skip").tolist() == [[1.5, 2], [3, 4]]
    assert_array_equal(read_array(path, empty_rows="missing"), [[1.5, 2], [nan, nan], [3, 4]])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_require_the_keyword(write_file, encoding):
    path = write_file("T (°C)\n1.5\n2\n", encoding=encoding)
    with pytest.raises(ValueError, match="encoding="):
        read_array(path)
    assert read_array(path, encoding=encoding).tolist() == [1.5, 2]


def test_a_long_table_keeps_every_bit(write_file):
    values = np.random.default_rng(0).normal(size=(9000, 5))
    values[7000, 2] = nan
    text = "\n".join(";".join(map(repr, row)) for row in values.tolist())
    assert_array_equal(read_array(write_file(text.replace(".", ",").replace("nan", ""))), values)


def test_limits_and_bad_keywords(write_file, monkeypatch):
    for options in ({"decimal": "comma"}, {"skip_rows": -1}, {"encoding": "?"}, {"key": "a"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            read_array(write_file("1.5\n"), **options)
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 3)
    with pytest.raises(ValueError, match="limit"):
        read_array(write_file("1.5\n"))


@pytest.mark.parametrize(
    ("text", "options", "has_axis_header"),
    [
        ("0.1,0.2,5\n0.3,0.4,\n", {}, False),
        ("A1 0.1 0.2 5\nA2 0.3 0.4 NaN\n", {}, False),
        ("\ufeffPlate 3\r\nT [K];Y (m);X (m);\r\n5;0,2;0,1;\r\n;0,4;0,3;\r\n", {}, True),
        ('id,x_mm,y_mm,T,note\n1,0.1,0.2,5,"loose, 1,5"\n2,0.3,0.4,NA,\n', {}, True),
        ("Sensor  Y (m)  X (m)  T [K]\nA 0.2 0.1 5\nB 0.4 0.3 nan\n", {}, True),
        ("# y x value\n0.2 0.1 5\n0.4 0.3 nan\n", {}, True),
        ("y,x,T\nm,m,K\n0.2,0.1,5\n0.4,0.3,\n", {}, True),
        ("x,y,p,T (K)\n0.1,0.2,9,5\n0.3,0.4,9,\n", {"columns": "t"}, True),
        ("T,north,east\n5,0.2,0.1\n,0.4,0.3\n", {"columns": "east, north, T"}, False),
        ("9,0.1,0.2,5\n9,0.3,0.4,\n", {"columns": [2, 3, 4]}, False),
    ],
)
def test_sensor_tables(write_file, text, options, has_axis_header):
    points, values = read_sensors(write_file(text), **options)
    assert points.tolist() == [[0.1, 0.2], [0.3, 0.4]]
    assert_array_equal(values, [5, nan])
    assert is_sensor_table(write_file(text)) is has_axis_header


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,p,T\n0.1,0.2,9,5\n", "'p', 'T'.*columns="),
        ("T,north,east\n5,0.2,0.1\n", "'north'.*columns="),
        ("1,0.1,0.2,5\n", "4 columns.*columns="),
        ("x,y\n0.1,0.2\n", "column of readings"),
        ("x,y,T\n0,1,0,2,5\n", "5 columns"),
        ("x,y,T\n0.1,0.2,5\n,0.4,6\n", "line 3"),
        ("x,y,T\n0.1,0.2,broken\n0.3,0.4,6\n", "line 2, column 3"),
        ("x,y,T\n0.1,0.2,5\n0.3,0.4,broken\n", "line 3, column 3"),
        ("id,x,y,T\na,0.1,0.2,5\nTotal,0.1,0.2,5\n", "Line 3"),
    ],
)
def test_ambiguous_sensor_tables(write_file, text, message):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read_sensors(write_file(text))
