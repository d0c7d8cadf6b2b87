"""Reading files: every ordinary form gives the clean file's values, or a message that names the cause."""

import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from crc_compiler.data.tables import ReadOptions, Roles, load_table, read_table, training_data
from crc_compiler.errors import CRCWarning, DataError

WILD = Path(__file__).parents[1] / "fixtures" / "wild"
CLEAN = pd.read_csv(WILD / "clean.csv")
X = CLEAN.iloc[:, :4].to_numpy()
TEXT = (WILD / "clean.csv").read_text()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def train(path, target="diagnosis", options=None, **roles):
    return training_data(load_table(path, options), Roles(target, **roles))


@pytest.mark.parametrize(
    ("name", "first_line"),
    [
        ("clean.csv", 2),
        ("r-row-names.csv", 2),
        ("r-write-table.txt", 2),
        ("german-excel.csv", 4),
        ("catalogue-units-row.tsv", 7),
        ("title-and-text-numbers.xlsx", 4),
        ("one-based.libsvm", 1),
    ],
)
def test_wild_files_equal_the_clean_one(name, first_line):
    data = train(WILD / name)
    np.testing.assert_allclose(data.X, X, rtol=1e-15)
    assert list(data.y == data.y[0]) == list(CLEAN.diagnosis == "malignant")
    assert list(data.lines) == list(range(first_line, first_line + 72))


def test_wild_error_bars():
    path = WILD / "error-bars.csv"
    data = train(path, ignore=["sample"], columns=["sd={} error"])
    assert np.array_equal(data.X, X)
    assert data.per_row["sd"][0].tolist() == [1.095, 0.9053, 153.4, 0.006399]
    with pytest.raises(DataError, match=r"'sample' looks like an identifier.*--ignore"):
        train(path, columns=["sd={} error"])


def test_wild_detection_limit():
    with pytest.raises(DataError, match=r"line 13, column 'smoothness': '<0.05'"):
        train(WILD / "detection-limit.csv")
    with pytest.warns(CRCWarning, match=r"'<0.05'.*stays text"):
        read_table(WILD / "detection-limit.csv")


def test_wild_without_header():
    path = WILD / "no-header-ids-missing.data"
    with pytest.raises(DataError, match=r"line 24, column '7': '\?' is a missing value"):
        train(path, "11")
    assert "'1' looks like an identifier" in " ".join(train(path, "11", missing="drop").notes)
    data = train(path, "11", features=["2-10"], missing="drop")
    assert data.X.shape == (683, 9)
    assert data.X[0].tolist() == [5, 1, 1, 1, 2, 1, 3, 1, 1]
    assert "dropped 16 rows" in data.notes[-1]
    assert "683 rows are left" in data.notes[-1]


FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace(",", "\t").encode("utf-16"),
    "bare utf-16": TEXT.encode("utf-16-be"),
    "old mac": TEXT.replace("\n", "\r"),
    "pipes": TEXT.replace(",", " | "),
    "aligned": CLEAN.to_string(index=False),
    "printed with index": CLEAN.to_string(),
    "index": CLEAN.to_csv(),
    "index saved twice": CLEAN.reset_index().to_csv(),
    "numpy header": "# " + TEXT.replace(",", " "),
    "title of five words": "Nuclei of the first batch\n\n" + TEXT.replace(",", " "),
    "metadata": "Rows,72,,,\nMade by,me,,,\n" + TEXT,
    "comments": TEXT.replace("\n13.0,", '\n# 5" apart\n\n#1,2,3,4,benign\n13.0,'),
    "long preamble": "# note, of; sorts\n" * 300 + TEXT,
    "excel hint": "sep=;\n" + TEXT.replace(",", ";").replace(".", ","),
    "thousands": TEXT.replace(",", ";").replace(".", ",").replace("1001,0", "1.001"),
    "parquet": CLEAN.set_index(pd.Index(range(500, 428, -1), name="key").astype(str)).to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms(saved, form):
    data = train(saved(FORMS[form]), " Diagnosis")
    assert data.feature_names == list(CLEAN.columns[:4])
    assert np.array_equal(data.X, X)
    assert list(data.y) == list(CLEAN.diagnosis)


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    pd.testing.assert_frame_equal(read_table("-"), CLEAN)


def test_npy_but_no_pickles(tmp_path):
    np.save(tmp_path / "a.npy", X)
    assert np.array_equal(train(tmp_path / "a.npy", "4", labels=False).X, X[:, :3])
    np.save(tmp_path / "b.npy", np.array([{}], object))
    with pytest.raises(DataError, match="array of numbers"):
        load_table(tmp_path / "b.npy")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("a,b,y\n", "no rows"),
        ("a,b,y\n1,2,u\n\n1,2\n3,4,v\n5,6,v\n", "line 4: '1, 2' has 2 cells"),
        ('a,b,y\n1,2,u\n3,4,v\n3,4,"v\n5,6,v\n', "line 4: a quote is never closed"),
        ('a,b,y\n1,2,"u\nv"\n3,x,v\n5,6,v\n7,8,u\n', "line 4, column 'b': 'x'"),
        ("a,b,y\n1,2,u\n#DIV/0!,4,v\n5,6,v\n7,8,u\n", "line 3, column 'a'"),
        ("a,y\n<0.05,w\n1,u\n2,v\n3,v\n", "line 2, column 'a'"),
        ("a,b,y\n,,u\n1,2,u\n3,4,v\n", "line 2, column 'a': an empty cell"),
        ("a,b,y\n1,2,u\n\n,,\n3,?,v\n", "line 5, column .b."),
        ("a,b,y\n1,inf,u\n3,4,v\n", "not finite"),
        ("a;y\n1,234;u\n2,345;v\n", "--decimal"),
        ("a,y\n1,5,u\n1,7,v\n2,5,v\n", "2 names stand above rows of 3"),
        ("a,2019,y\n1,2,3\n4,5,6\n", "--header or --no-header"),
        ("0,1,2\n1.5,2.5,1\n4,5,0\n", "--header or --no-header"),
        ("a,a,y\n1,2,3\n", "more than one column is called 'a'"),
        ("a,y\n1,u\na,y\n2,v\n3,v\n4,u\n", "header is repeated"),
        ("a,town,y\n1,Oslo,u\n2,Rome,v\n", "'town'.*--categorical"),
        ("1 1:2 3:4\n\n-1 2:1 1:5\n", "line 3.*not LIBSVM"),
        (b"PK\3\4broken", "Excel"),
        (b"PAR1\0broken", "Parquet"),
        (gzip.compress(TEXT.encode(), mtime=0)[:99], "compressed"),
        (b"\x80\x04\x95\x01\x02", "not a table"),
    ],
)
def test_refusals(saved, content, message):
    with pytest.raises(DataError, match=message):
        train(saved(content), "y")


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a;y\n1,234;u\n", {"decimal": ","}, {"a": [1.234], "y": ["u"]}),
        ("a;y\n1,234;u\n", {"decimal": "."}, {"a": [1234], "y": ["u"]}),
        ("400,410\n1,2\n", {"header": True}, {"400": [1], "410": [2]}),
        ("0,1,2\n3,4,5\n", {"header": False}, {"1": [0, 3], "2": [1, 4], "3": [2, 5]}),
        ("n,7\na,b\n1,2\n", {"skip": 1}, {"a": [1], "b": [2]}),
        ("a:b\n1:2\n", {"sep": ":"}, {"a": [1], "b": [2]}),
        ("да,b\n1,2\n".encode("cp1251"), {"encoding": "cp1251"}, {"да": [1], "b": [2]}),
        ("x\n1,5\n2,25\n", {"sep": ";"}, {"x": [1.5, 2.25]}),
        ("id,a\n007,−1.5\n010,+2\n", {}, {"id": ["007", "010"], "a": [-1.5, 2]}),
        ("id,a\n#1,5\n#2,6\n", {}, {"id": ["#1", "#2"], "a": [5, 6]}),
        ("a,b\nx,u\ny,u\n", {}, {"a": ["x", "y"], "b": ["u", "u"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::crc_compiler.errors.CRCWarning")
def test_read_table(saved, content, options, expected):
    assert read_table(saved(content), **options).to_dict("list") == expected


LONG = "a,b,y\n" + "1,2,u\n" * 300  # longer than the rows that show the header


def test_untidy_rows_far_down_keep_their_cells_and_lines(saved):
    rows = ['# 5" apart', '3, 4, "v, w"', ",,", "", "5,6,x,,", '7,8,"p', 'q"', "---", "9,10,11 # checked"]
    table = load_table(saved(LONG + "\n".join(rows)))
    assert table.spelled("y").to_pylist()[300:] == ["v, w", "x", "p\nq", "11"]
    assert table.numbers("b").tolist()[300:] == [4, 6, 8, 10]
    assert (table.lines.tolist()[300:], table.blank_lines) == ([303, 306, 307, 310], [304])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('1,2,"u\nv"\n3,4\n', "line 304: '3, 4' has 2 cells"),
        ("1,2,u,9\n3\n", "line 302: '1, 2, u, 9' has 4 cells"),
        ('1,2,"u\n3,4,v\n', "line 302: a quote is never closed"),
        ('1,"2\n' + "3,4,v\n" * 2_000_000, "line 302: a quote is never closed"),
        ('1,2,"u\n' + "3,4,v\n" * 30_000 + '5,6,w"\n', "line 302: a quote is never closed"),
    ],
    ids=["short", "long", "open quote", "open quote in a large file", "two stray quotes"],
)
def test_refusals_far_down(saved, rows, message):
    with pytest.raises(DataError, match=message):
        load_table(saved(LONG + rows))


def test_no_installed_detector_guesses_an_encoding(saved, caplog):
    with pytest.raises(DataError, match="--encoding"):
        load_table(saved("名前、値,b\n東京、大阪,2\n".encode("shift_jis")))
    for empty in (b"", "".encode("utf-8-sig"), "".encode("utf-16")):
        with pytest.raises(DataError, match="no rows"):
            load_table(saved(empty))
    assert not caplog.records


def test_missing_codes_match_as_numbers(saved):
    frame = read_table(saved("a,b\n-999.0,1\n2,none\n3,4\n"), na=[-999, "None"])
    np.testing.assert_array_equal(frame, [[np.nan, 1], [2, np.nan], [3, 4]])


def test_sheets():
    with pytest.raises(DataError, match="did you mean 'notes'"):
        load_table(WILD / "title-and-text-numbers.xlsx", ReadOptions(sheet="note"))


@seed(0)
@settings(max_examples=100, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1, max_size=6),
    sep=st.sampled_from([",", ";", "\t", " ", "|", ", "]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    above=st.sampled_from(["", "# a comment\n", "Title\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_dialect_gives_the_exact_numbers(tmp_path_factory, rows, sep, end, above, encoding):
    lines = [sep.join(["größe", "b", "y"]), *(sep.join([repr(a), repr(b), "u"]) for a, b in rows)]
    path = tmp_path_factory.getbasetemp() / "dialect"
    path.write_bytes((above + end.join(lines)).encode(encoding))
    data = train(path, "y")
    assert data.feature_names == ["größe", "b"]
    assert data.X.tolist() == [list(row) for row in rows]
