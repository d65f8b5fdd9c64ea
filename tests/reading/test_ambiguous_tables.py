"""No row or column of a table is dropped, added or chosen by a guess."""

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from ganinverse.reading import read_array, read_sensors

SENSORS = "id,x,y,T\nS1,0.2,0.2,20.0\nS2,0.4,0.4,22.0\n"


@pytest.fixture
def write_table(tmp_path):
    def write_table(text):
        (tmp_path / "data.csv").write_text(text, encoding="utf-8")
        return tmp_path / "data.csv"

    return write_table


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("0,1,2,3\n1.0,1.0,1.0,1.0\n1.0,10.0,10.0,1.0\n", {"skip_rows": 1},
         [[1, 1, 1, 1], [1, 10, 10, 1]]),
        ("0;1\n1;1\n0;1\n", {"skip_rows": 1}, [[1, 1], [0, 1]]),
        ("1;2;3\n7;7;9\n", {"skip_rows": 0}, [[1, 2, 3], [7, 7, 9]]),
        ("10,20,30\n1.0,1.0,2.0\n", {"skip_rows": 1}, [1, 1, 2]),
        ("0\n1\n1\n", {"skip_rows": 1}, [1, 1]),
        (",0,1\n5,1.0,2.0\n9,3.0,4.0\n", {"skip_rows": 1, "skip_columns": 1}, [[1, 2], [3, 4]]),
        (",a,b\n5,1.0,2.0\n9,3.0,4.0\n", {"skip_columns": 1}, [[1, 2], [3, 4]]),
        ("0,7,7\n1,7,9\n2,9,9\n", {"skip_columns": 1}, [[7, 7], [7, 9], [9, 9]]),
        ("1.5,2.5\n,\n7.5,8.5\n", {"empty_rows": "missing"}, [[1.5, 2.5], [nan, nan], [7.5, 8.5]]),
        (",\n7.5,8.5\n", {"empty_rows": "missing"}, [[nan, nan], [7.5, 8.5]]),
        ("a,b\n,\n7.5,8.5\n", {"empty_rows": "missing"}, [[nan, nan], [7.5, 8.5]]),
    ],
)  # fmt: skip
def test_ambiguous_matrix_names_keyword(write_table, text, options, expected):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        read_array(write_table(text))
    assert_array_equal(read_array(write_table(text), **options), expected)


@pytest.mark.parametrize("delimiter", [",", ";", " "])
@pytest.mark.parametrize("row_index", [0, 1, 2])
@pytest.mark.parametrize(
    "cells",
    [
        ["#####", "2.5", "3.5"],
        ["#####", "#####", "#####"],
        ["2.5", "3.5", "#####"],
        ["#¡DIV/0!", "2.5", "3.5"],
        ["#N/D", "#N/D", "#N/D"],
        ["#ЗНАЧ!", "2.5", "3.5"],
        ["#BUSY", "2.5", "3.5"],
        ["Err:502", "Err:502", "Err:502"],
        ["broken", "broken", "3.5"],
    ],
)
def test_error_cell_is_rejected(write_table, delimiter, row_index, cells):
    rows = [["4.5", "5.5", "6.5"], ["7.5", "8.5", "9.5"]]
    rows.insert(row_index, cells)
    with pytest.raises(ValueError, match=rf"[Ll]ine {row_index + 1}\b"):
        read_array(write_table("\n".join(map(delimiter.join, rows))))


@pytest.mark.parametrize("text", ["#####\n1.5\n2.5\n", "1.5\n#####\n2.5\n"])
def test_overflow_in_single_column_is_rejected(write_table, text):
    with pytest.raises(ValueError, match="#####"):
        read_array(write_table(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#######\n# Run 7\n#######\n1.5\n2.5\n", [1.5, 2.5]),
        ("#######\n#a,b\n1.5,2.5\n#3.5,4.5\n", [1.5, 2.5]),
        ("# 1 3\n#size 1 3\n1.5 2.5 3.5\n", [1.5, 2.5, 3.5]),
        ("#dt,0.1\n#version,2\n1.5,2.5\n", [1.5, 2.5]),
        ("Report,\n,\n1.5,2.5\n,\n", [1.5, 2.5]),
        ("# missing_value = -99.9\n1.5,-99.9\n", [1.5, nan]),
        ("NoData,-9999\n1.5,-9999\n", [1.5, nan]),
    ],
)
def test_comments_and_declarations(write_table, text, expected):
    assert_array_equal(read_array(write_table(text)), expected)


@pytest.mark.parametrize("header", ["id,x,y,T\n", "", "Run 7\nid,x,y,T\n"])
@pytest.mark.parametrize("delimiter", [",", ";", " "])
@pytest.mark.parametrize(
    "ids",
    [("#1", "S2", "#3", "S4"), ("#1", "#2", "#3", "#4"), ("#A", "#B", "#C", "#D"),
     ("SD-1", "Max2", "Ref", "Mid")],
)  # fmt: skip
def test_sensor_ids_are_not_comments_or_summaries(write_table, header, delimiter, ids):
    text = header + "{},0.2,0.2,20.5\n{},0.4,0.3,21.0\n{},0.6,0.7,22.5\n{},0.8,0.1,19.0\n"
    table = read_sensors(write_table(text.format(*ids).replace(",", delimiter)))
    assert table.values.tolist() == [20.5, 21, 22.5, 19]
    assert table.points[:, 0].tolist() == [0.2, 0.4, 0.6, 0.8]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,x,y,T\nTC 1 #2,0.1,0.2,19\nS2,0.4,0.4,22\n", [19, 22]),
        (SENSORS + "# S3,0.1,0.9,5\n# Mean,0.3,0.3,21.0\n", [20, 22]),
        (SENSORS + "S3,0.3,0.3,21.0\n", [20, 22, 21]),
        ("x,y,T\n0.1,0.1,1.0\n0.9,0.1,3.0\n0.1,0.9,1.0\n0.9,0.9,3.0\n0.5,0.5,2.0\n",
         [1, 3, 1, 3, 2]),
        ("x,y,T\n0,0,0\n1,0,1\n0,1,2\n1,1,3\n", [0, 1, 2, 3]),
        ("date,x,y,T,material,note\n2024-05-01,0.1,0.2,5,steel,\n", [5]),
        ("ch,x,y,T,statistic\n1,0.1,0.2,5,mean\n2,0.3,0.2,6,mean\n", [5, 6]),
        ("x,y,T\n0.1,0.2,\n", [nan]),
        ("x y T\n10 20 30\n10.5 20.5 2.5\n", [30, 2.5]),
        ("# x y T\n1 2 3\n4 7 5\n", [3, 5]),
        ("day,x,y,T\n3-Jan-24,0.1,0.2,5\n4 March 2024,0.3,0.1,6\n", [5, 6]),
        ("storey,x,y,T,plot\n1st floor,0.1,0.2,5,1-A\n2nd floor,0.3,0.1,6,1-B\n", [5, 6]),
        ("site,x,y,head,operator\n12A,0.1,0.2,5,\n13B,0.3,0.1,6,\n", [5, 6]),
    ],
)  # fmt: skip
def test_unambiguous_sensor_table(write_table, text, expected):
    assert_array_equal(read_sensors(write_table(text)).values, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ch,x,y,T\n1,0.2,0.2,20.5°C\n2,0.4,0.3,21.0°C\n", "line 2, column 4.*20.5°C"),
        ("depth,x,y,heat\n7,0.2,0.2,20 K\n9,0.4,0.3,21 K\n", "'depth', 'heat'.*columns="),
        ("depth,x,y,T\n7,0.2,0.2,off\n9,0.4,0.3,off\n", "'depth', 'T'.*columns="),
        ("port,x,y,heat\n1,0.2,0.2,off\n2,0.4,0.3,off\n", "'port'.*sensor numbers"),
        ("1,0.2,0.2,20.5°C\n2,0.4,0.3,21.0°C\n", "4 columns.*columns="),
        ("1,0.2,0.2,\n2,0.4,0.3,\n", "columns="),
        ("x,y,T,std\n0.2,0.2,,0.1\n0.4,0.3,,0.1\n", "'T', 'std'.*columns="),
        ("x,y,heat,depth\n0.2,0.2,#N/A,7\n", "'heat', 'depth'.*columns="),
        ("x,y,heat,T_err\n0.2,0.2,off,0.1\n", "'T_err'.*uncertainty"),
        ("0,1,2\n0.2,0.2,20.5\n", "column numbers"),
        ("id,x,y,T\nS0,,,\nS1,0.2,0.2,20.5\n", "line 2"),
        (SENSORS + "#S3,0.1,0.9,5\n", "Line 4.*comment or data"),
        ("id,x,y,T\n1,0.2,0.2,20.5\n#2,0.4,0.3,21\n", "Line 3.*comment or data"),
        (SENSORS + "Mean,0.3,0.3,21.0\nStd,0.1,0.1,1.0\n", "Line 4.*'Mean'"),
        (SENSORS + "St. dev.,0.1,0.1,1.0\n", "Line 4.*summary"),
        (SENSORS + "MAX:,0.4,0.4,22\nS3,0.1,0.9,5\n", "Line 4.*summary"),
        ("x,y,T,id\n0.3,0.3,21.0,Mittelwert\n0.2,0.2,20.0,S1\n", "Line 2.*summary"),
        (SENSORS + "平均,0.3,0.3,21.0\n", "Line 4 equals the mean"),
        (SENSORS + ",0.14,0.14,1.41\n", "Line 4 equals the sample standard deviation"),
        ("x,y,T\n0.1,0.2,5\n0.3,0.1,6\n0.2,0.4,7\n0.6,0.7,18\n", "Line 5 equals the sum"),
    ],
)
def test_ambiguous_sensor_table_is_rejected(write_table, text, message):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read_sensors(write_table(text))


def test_chosen_columns_do_not_hide_header_or_summary(write_table):
    with pytest.raises(ValueError, match="summary"):
        read_array(write_table(SENSORS + "Mean,0.3,0.3,21.0\n"), columns="T")
    with pytest.raises(ValueError, match="column numbers"):
        read_array(write_table("0,1,2\n0.5,0.7,0.9\n"), columns=2)


def test_consecutive_integers_are_data(write_table):
    assert_array_equal(read_array(write_table("0,1,2\n3,4,5\n")), np.arange(6).reshape(2, 3))


def test_a_header_that_is_only_a_unit_is_not_a_sensor_id(write_table):
    table = read_sensors(write_table("x,y,%\n0.2,0.2,41.5\n0.4,0.4,37.5\n"))
    assert_array_equal(table.values, [41.5, 37.5])
    with pytest.raises(ValueError, match="columns"):
        read_sensors(write_table("x,y,%,T\n0.2,0.2,41.5,20.5\n0.4,0.4,37.5,22.5\n"))
