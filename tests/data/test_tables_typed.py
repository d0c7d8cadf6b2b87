"""What a file's cells mean beyond their digits: durations, codes, limits, number formats and formulas."""

import io
import re
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from crc_compiler.data.tables import (
    ReadOptions,
    Roles,
    folder_data,
    layout_for,
    load_table,
    matching_data,
    read_table,
    training_data,
)
from crc_compiler.errors import CRCWarning, DataError

WAITS = np.array([69, 76, 60, 84])
Y = 2.0 * WAITS + 1
LONG = 2**60


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parquet(path="t.parquet", **columns):
    pq.write_table(pa.table(columns), path)
    return path


def text(content):
    Path("t.csv").write_text(content, encoding="utf-8")
    return "t.csv"


def train(path, na=(), **roles):
    return training_data(load_table(path, ReadOptions(na=na)), Roles("y", labels=False, **roles))


def waits(unit):
    return pa.array(WAITS.astype("m8[s]").astype(f"m8[{unit}]"))


# Durations and times


@pytest.mark.parametrize(("trained", "new"), [("s", "ms"), ("ns", "s"), ("ms", "us")])
def test_a_saved_model_takes_durations_in_any_unit(run, trained, new):
    Path("line.crc").write_text("regress squared\npenalty r(w) = 0")
    run(f"fit line.crc {parquet(wait=waits(trained), y=Y)} --target y --cv 0 --out m.crcmodel")
    predicted = run(f"predict m.crcmodel {parquet(wait=waits(new))}").table.iloc[:, -1]
    assert predicted.tolist() == pytest.approx(Y, rel=1e-4)


def test_values_bars_and_target_share_the_second():
    data = train(parquet(a=waits("ms"), a_err=waits("ns"), y=waits("us")), columns=["sd={}_err"])
    assert data.X[:, 0].tolist() == data.per_row["sd"][:, 0].tolist() == data.y.tolist() == WAITS.tolist()


def test_the_parts_of_a_folder_may_differ_in_unit():
    parquet("1.parquet", wait=waits("s"), y=Y)
    parquet("2.parquet", wait=waits("ns"), y=Y)
    assert folder_data(".", Roles("y", labels=False)).X.compute()[:, 0].tolist() == [*WAITS, *WAITS]


def test_durations_and_plain_numbers_do_not_mix():
    timed, plain = parquet("1.parquet", wait=waits("ms"), y=Y), parquet("2.parquet", wait=WAITS, y=Y)
    with pytest.raises(DataError, match="'wait' holds no durations, but in training it did"):
        matching_data(load_table(plain), train(timed).layout)
    for layout in (train(plain).layout, layout_for(["wait"])):
        with pytest.raises(DataError, match="'wait' holds durations, but in training it did not"):
            matching_data(load_table(timed), layout)


def test_a_model_that_records_no_durations_reads_them_as_it_was_trained():
    layout = train(path := parquet(wait=waits("ms"), y=Y)).layout
    del layout["durations"]
    assert matching_data(load_table(path), layout).X[:, 0].tolist() == (1000 * WAITS).tolist()


def test_a_frame_keeps_its_durations():
    assert read_table(parquet(wait=waits("ms"))).wait.dt.total_seconds().tolist() == WAITS.tolist()


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_timestamp_is_no_number_and_one_level_in_any_unit(zone):
    def days(unit):
        instants = np.array(["2020-01-01", "2020-01-02T00:00:00.5"] * 2, f"M8[{unit}]")
        return parquet(day=pa.array(instants, pa.timestamp(unit, zone)), y=Y)

    with pytest.raises(DataError, match=r"row 1, column 'day'.* is not a number"):
        train(days("ms"))
    layout = train(days("ms"), categorical=["day"]).layout
    assert matching_data(load_table(days("ns")), layout).X.tolist() == [[1, 0], [0, 1]] * 2


# Codes for missing values


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64(), pa.decimal128(20, 0), pa.string()])
@pytest.mark.parametrize(("last", "na"), [(LONG + 2, -999), (None, ()), (999, 999), (LONG + 2, LONG + 2)])
def test_long_identifiers_keep_their_digits(kind, last, na):
    found = read_table(parquet(id=pa.array([LONG, LONG + 1, last]).cast(kind)), na=na).id
    expected = [LONG, LONG + 1] if last in (None, na) else [LONG, LONG + 1, last]
    assert [int(value) for value in found.dropna()] == expected


@pytest.mark.parametrize(
    ("code", "column"),
    [
        ("-99.9", pa.array([Decimal("1.5"), Decimal("-99.9")])),
        ("-99.9", pa.array([Decimal("1.500"), Decimal("-99.900")])),
        ("-99.9", pa.array([1.5, -99.9], pa.float32())),
        ("-99.9", pa.array(np.array([1.5, -99.9], np.float16))),
        ("-99.9", pa.array(["1.5", "-99.90"]).dictionary_encode()),
        ("inf", pa.array([1.5, np.inf])),
        ("-1.7976931348623157e308", pa.array([1.5, np.finfo(float).min])),
        ("9223372036854775807", pa.array(["1.5", "9223372036854775807"])),
    ],
)
def test_a_code_is_missing_however_it_is_stored(code, column):
    path = parquet(a=column, y=[1, 2])
    np.testing.assert_array_equal(read_table(path, na=code).a.astype(float), [1.5, np.nan])
    assert train(path, na=[code], missing="drop").X.tolist() == [[1.5]]


# Limits

LATER_ROWS = "MW-4,3.02,3.54\nMW-5,4.41,3.24\nMW-6,2.53,4.85\nMW-7,1.69,1.18\nMW-8,4.63,2.06\n"


def assert_refused_as_limit(path, place, **roles):
    with pytest.raises(DataError, match=re.escape(f"{place} is a limit")) as caught:
        train(path, **roles)
    assert not re.search("--na|--missing|--categorical|plain number|drop", str(caught.value))


@pytest.mark.parametrize(
    "cell", ["ND<0.5", "<0.5", "≥ 200", "ND", "N/D", "BDL", "<LOQ", "not detected", "0.5 U", "<1 mg/L"]
)
@pytest.mark.parametrize("name", ["MW-1", "Alder", ""])
def test_limits_in_the_first_rows_are_data(cell, name):
    path = text(f"well,a,y\n{name},{cell},{cell}\n{LATER_ROWS}")
    assert_refused_as_limit(path, f"line 2, column 'y': {cell!r}", ignore=["well"])
    with pytest.warns(CRCWarning, match="is a limit"):
        assert len(read_table(path)) == 6


def test_limits_are_not_taken_for_names_or_categories():
    assert len(load_table(text("MW-1,ND<0.5,ND<1.0\n" + LATER_ROWS)).lines) == 6
    assert_refused_as_limit(text("a,y\n<5,1\n<5,2\n7,3\n<5,4\n"), "line 2, column 'a': '<5'")


def test_names_and_categories_are_not_taken_for_limits():
    assert train(text("Nd,<2mm,y\n1,2,3\n4,5,6\n")).feature_names == ["Nd", "<2mm"]
    with pytest.raises(DataError, match="is not a number; the column holds text"):
        train(text("age,y\n<18,1\n18-65,2\n>65,3\n"))


@pytest.mark.parametrize("row", ["MW-1,dry,broken", "MW-1,-,-", "Alder,lost,lost", "Alder,1.2*,0.4J"])
def test_other_words_in_the_first_row_are_refused_by_line(row):
    with pytest.raises(DataError, match=r"line 2, column 'y': .* is not a number"):
        train(text(f"well,a,y\n{row}\n{LATER_ROWS}"), ignore=["well"])


@pytest.mark.parametrize("row", [",mg/L,mg/L", ",ppb,ppb", "name,fathoms,knots", "units,stone,stone"])
def test_units_are_still_skipped(row):
    assert train(text(f"well,a,y\n{row}\n{LATER_ROWS}"), ignore=["well"]).lines.tolist() == [3, 4, 5, 6, 7]


# Excel


def workbook(value, number_format="General", edit=lambda xml: xml):
    """A sheet with this in B3. `edit` changes the XML, to give what other programs write."""
    book = openpyxl.Workbook()
    for row in [["a", "b", "y"], [1, 5.5, 2], [2, value, 3], [3, 6.5, 5], [4, 7.5, 7]]:
        book.active.append(row)
    book.active["B3"].number_format = number_format
    book.save(stream := io.BytesIO())
    with zipfile.ZipFile(stream) as saved, zipfile.ZipFile("t.xlsx", "w") as edited:
        for name in saved.namelist():
            edited.writestr(name, edit(saved.read(name).decode()))
    return "t.xlsx"


@pytest.mark.parametrize(
    ("value", "number_format", "displayed"),
    [
        (4.25, '"<"0.0', "<4.25"),
        (4, r"\<0.00", "<4"),
        (4, "<General", "<4"),
        (4, '[Red]"ND < "0_)', "ND < 4"),
        (200, '">"#,##0" mg/L"', ">200 mg/L"),
        (1.5, '[<4]"<4.0";0.0', "<4.0"),
        (9, '[<=4]0.0;"≥"0', "≥9"),
        (0, '0.0;-0.0;"ND"', "ND"),
        ("4.0", '"<"@', "<4.0"),
    ],
)
def test_a_cell_that_shows_as_a_limit_is_one(value, number_format, displayed):
    assert_refused_as_limit(workbook(value, number_format), f"row 3, column 'b': {displayed!r}")


@pytest.mark.parametrize(
    "number_format", ["0.0", '[<4]"<4.0";0.0', '0.0;"<"0.0', '0.0;-0.0;"ND"', '0.0" mg"', "0_<", "0%", "@"]
)
def test_other_formats_leave_the_value_whole(number_format):
    assert train(workbook(4.125, number_format)).X[1, 1] == 4.125


def computed(value, kind="n", by_excel=True):
    def edit(xml):
        xml = re.sub(r'<c r="B3".*?</c>', f'<c r="B3" t="{kind}"><f>A3*2</f><v>{value}</v></c>', xml)
        return xml.replace('fullCalcOnLoad="1"', "") if by_excel else xml

    return edit


@pytest.mark.parametrize("edit", [str, computed(""), computed(0, by_excel=False)])
def test_a_formula_without_a_saved_value_is_refused_where_it_is_used(edit):
    path = workbook("=A3*2", edit=edit)
    for read in (read_table, lambda p: train(p, missing="keep"), lambda p: train(p, categorical=["b"])):
        with pytest.raises(DataError, match="row 3, column 'b': the formula has no saved value"):
            read(path)
    assert train(path, ignore=["b"]).X[:, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [(computed(4), 4), (computed(4, by_excel=False), 4), (computed(0), 0), (computed("", "str"), np.nan)],
)
def test_a_formula_gives_its_saved_value(edit, expected):
    pd.testing.assert_series_equal(
        read_table(workbook("=A3*2", edit=edit)).b, pd.Series([5.5, expected, 6.5, 7.5], name="b")
    )
