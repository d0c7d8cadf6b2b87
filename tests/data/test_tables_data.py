"""From tables to arrays and back: training data, new tables, parameter files, folders and results."""

import io
import json
import sys

import numpy as np
import pandas as pd
import pytest

from crc_compiler.data import tables
from crc_compiler.data.tables import Roles, layout_for, load_table, matching_data, training_data
from crc_compiler.errors import DataError

STUDY = """id,a,a err,site,w,y,y err
01,1,0.1,north,1,+1,9
02,4,0.2,south,1,-1,9
03,5,0.3,north,3,1.0,9
04,4,0.4,?,4,+1,9
"""
ROLES = Roles("y", categorical=["site"], columns=["sd={} err"], weight="w", id="id", missing="mean")


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


@pytest.fixture
def study(saved):
    return training_data(load_table(saved(STUDY)), ROLES)


def test_every_part_of_training_data(study):
    assert study.feature_names == ["a", "site=north", "site=south"]
    np.testing.assert_allclose(study.X, [[1, 1, 0], [4, 0, 1], [5, 1, 0], [4, 0.8, 0.2]])
    np.testing.assert_allclose(study.per_row["sd"], np.outer([0.1, 0.2, 0.3, 0.4], [1, 0, 0]))
    assert study.y.tolist() == [1, -1, 1, 1]
    assert tables.spell_labels([-1, 1], study.layout) == ["-1", "+1"]
    assert study.weights.tolist() == [1, 1, 3, 4]
    assert study.ids.tolist() == ["01", "02", "03", "04"]
    assert json.loads(json.dumps(study.layout)) == study.layout


GAPPED = STUDY.replace("02,4,", "02,,")


def test_a_gap_gets_the_weighted_mean(saved):
    data = training_data(load_table(saved(GAPPED)), Roles("y", features=["a"], weight="w", missing="mean"))
    assert data.X.ravel().tolist() == [1, 4, 5, 4]


@pytest.mark.parametrize(
    ("text", "place"),
    [(GAPPED, "line 3, column 'a'"), (STUDY.replace("0.4", ""), "line 5, column 'a err'")],
)
def test_a_mean_has_no_error_bar(saved, study, text, place):
    with pytest.raises(DataError, match=f"{place}.*measured x"):
        training_data(load_table(saved(text)), ROLES)
    with pytest.raises(DataError, match=f"{place}.*measured x"):
        matching_data(load_table(saved(text)), study.layout, per_row="required")


def test_an_older_model_keeps_its_bars_for_gaps(saved, study):
    layout = study.layout | {"deviations": {"a": 1.5}}
    data = matching_data(load_table(saved(GAPPED.replace("0.4", ""))), layout, per_row="required")
    assert data.per_row["sd"][:, 0].tolist() == [0.1, 1.5, 0.3, 1.5]


def test_listed_and_single_columns(saved):
    table = load_table(saved("a,b,e1,e2,r,g,y\n1,2,3,4,5,u,6.5\n"))
    data = training_data(table, Roles("y", labels=False, columns=["sd=e2,e1", "rho=r"], group="g"))
    assert (data.X.tolist(), data.y.tolist(), data.groups.tolist()) == ([[1, 2]], [6.5], ["u"])
    assert {name: value.tolist() for name, value in data.per_row.items()} == {"sd": [[4, 3]], "rho": [5]}


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        (Roles("yy"), "did you mean 'y'"),
        (Roles("y", features=["a,y"]), "'y' cannot be a feature"),
        (Roles("y", columns=["sd={} err"]), "no column 'a err', 'b err'"),
        (Roles("y", weight="b"), "line 3, column 'b': '-4' is a negative weight"),
        (Roles("y", ignore=["1-2"]), "no column is left"),
    ],
)
def test_refused_roles(saved, roles, message):
    with pytest.raises(DataError, match=message):
        training_data(load_table(saved("a,b,y\n1,2,u\n3,-4,v\n")), roles)


def test_new_table_by_name(saved, study):
    table = load_table(saved("SITE,extra,key,A\nsouth,x,007,2\neast,y,010,NA\n"))
    data = matching_data(table, study.layout, Roles(id="key"), target="optional", per_row="optional")
    assert data.X.tolist() == [[2, 0, 1], [4, 0, 0]]
    assert (data.ids.tolist(), data.y, data.per_row) == (["007", "010"], None, {})
    assert "line 3, column 'SITE': training saw no 'east'" in data.notes[-1]
    with pytest.raises(DataError, match="no column 'y' for the target"):
        matching_data(table, study.layout, target="required")
    with pytest.raises(DataError, match="no column 'a err' for the parameter 'sd'"):
        matching_data(table, study.layout, per_row="required")


def test_training_table_matches_itself(saved, study):
    data = matching_data(load_table(saved(STUDY)), study.layout, target="required", per_row="required")
    for part in ("X", "y", "weights"):
        assert np.array_equal(getattr(data, part), getattr(study, part))
    assert np.array_equal(data.per_row["sd"], study.per_row["sd"])


def test_models_trained_from_python(saved):
    table = load_table(saved("b,y,a\n1,true,2\n3,false,4\n"))
    data = matching_data(table, layout_for(["a", "b"], [False, True]), Roles("y"), target="required")
    assert (data.X.tolist(), data.y.tolist()) == ([[2, 1], [4, 3]], [True, False])
    assert matching_data(table, layout_for(2), Roles(ignore=["y"])).X.tolist() == [[1, 2], [3, 4]]
    with pytest.raises(DataError, match="3 columns to match by position"):
        matching_data(table, layout_for(2))
    with pytest.raises(DataError, match="no column 'c'"):
        matching_data(table, layout_for(["a", "c"]))
    with pytest.raises(DataError, match="line 2, column 'y': training saw no 'true'"):
        matching_data(table, layout_for(["a", "b"], ["u", "false"]), Roles("y"), target="required")


@pytest.mark.parametrize(("text", "row_id"), [("u,5,6\n", None), ("5,6\n", None), ("5,6,77\n", "3")])
def test_new_table_by_position(saved, text, row_id):
    layout = training_data(load_table(saved("u,1,2\nv,3,4\n")), Roles("1")).layout
    assert matching_data(load_table(saved(text)), layout, Roles(id=row_id)).X.tolist() == [[5, 6]]


def test_large_libsvm_stays_sparse(saved):
    data = training_data(load_table(saved("+1 1:2 90000:3\n-1 2:4\n" * 30)), Roles())
    assert (data.X.format, data.X.shape, data.X[0, 89999], data.X[1, 1]) == ("csr", (60, 90000), 3, 4)
    small = training_data(load_table(saved("1 1:2 3:3\n-1 2:4\n")), Roles())
    assert matching_data(load_table(saved("1 2:7\n")), small.layout).X.tolist() == [[0, 7, 0]]


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("b,a\n2,1\n", "vector", [1, 2]),
        ("name,sd\nB,2\nA,1\n", "vector", [1, 2]),
        ("b,2\na,1\n", "vector", [1, 2]),
        (",0\nb,2\na,1\n", "covariance", [1, 2]),
        ("1\n2\n", "vector", [1, 2]),
        ("1 0.5\n0.5 4\n", "covariance", [[1, 0.5], [0.5, 4]]),
        ("1,0\n0,1\n", "covariance", [[1, 0], [0, 1]]),
        ("b,a\n4,0.5\n0.5,1\n", "covariance", [[1, 0.5], [0.5, 4]]),
        (",b,a\na,0.5,1\nb,4,0.5\n", "covariance", [[1, 0.5], [0.5, 4]]),
        (",b,c,a\nb,4,0,0.5\nc,0,9,0\na,0.5,0,1\n", "covariance", [[1, 0.5], [0.5, 4]]),
        (",0,1\n0,1,0.5\n1,0.5,4\n", "covariance", [[1, 0.5], [0.5, 4]]),
        ("remark,a,b,\nok,0.5,4,b\nok,1,0.5,a\n", "covariance", [[1, 0.5], [0.5, 4]]),
        ("b,a\n1,2\n3,4\n", "matrix", [[2, 1], [4, 3]]),
    ],
)
def test_parameter_files(saved, text, kind, expected):
    assert tables.read_parameter(saved(text), ["a", "b"], kind)[0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,c\n1,0\n0,1\n", "not the feature 'b'"),
        ("a,b\n1,\n0,1\n", "line 2, column 'b'"),
        ("1,\n0,1\n", "line 1, column '2'"),
        ("a,b\n1,0\n0,1\n2,2\n", "square"),
    ],
)
def test_refused_covariances(saved, text, message):
    with pytest.raises(DataError, match=message):
        tables.read_parameter(saved(text), ["a", "b"], "covariance")


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    columns = {"=id": ["=1+1", "@x", "-a", "007"], "y": ["-1", "+1", "-", "a,b"], "z": np.arange(4) - 1.5}
    expected = "'=id,y,z\n'=1+1,-1,-1.5\n'@x,+1,-0.5\n'-a,-,0.5\n007,\"a,b\",1.5\n"
    tables.write_csv(columns, stream := io.StringIO())
    tables.write_csv(columns, tmp_path / "out.csv")
    assert stream.getvalue() == (tmp_path / "out.csv").read_text() == expected


def test_folder_equals_one_file(tmp_path, study):
    pytest.importorskip("dask.array")
    frame = pd.read_csv(io.StringIO(STUDY), dtype={"id": str, "y": str})
    (folder := tmp_path / "parts").mkdir()
    frame[:1].to_csv(folder / "0.csv", index=False)
    frame.iloc[1:, ::-1].to_parquet(folder / "1.parquet", row_group_size=2)
    assert tables.is_folder(folder) and tables.is_folder(folder / "*.csv")
    data = tables.folder_data(folder, ROLES)
    assert data.X.chunks == ((1, 2, 1), (3,))
    np.testing.assert_allclose(data.X.compute(), study.X)
    np.testing.assert_allclose(data.per_row["sd"].compute(), study.per_row["sd"])
    for part in ("y", "weights", "ids"):
        assert getattr(data, part).compute().tolist() == getattr(study, part).tolist()
    pd.read_csv(io.StringIO(GAPPED))[1:].to_parquet(folder / "1.parquet", row_group_size=2)
    filled = tables.folder_data(folder, Roles("y", features=["a"], weight="w", missing="mean"))
    assert filled.X.compute().tolist() == [[1], [4], [5], [4]]
    dropped = tables.folder_data(folder / "*", Roles("y", features=["a"], missing="drop"))
    assert dropped.X.compute().tolist() == [[1], [5], [4]]
    with pytest.raises(DataError, match=r"1\.parquet, row 1, column 'a'"):
        tables.folder_data(folder, Roles("y", features=["a"]))


def test_folder_without_dask(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "dask", None)
    with pytest.raises(DataError, match=r"crc-compiler\[dask\]"):
        tables.folder_data(tmp_path, ROLES)
