"""The commands, run as a user would type them, in a folder of their own."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import make_scorer, mean_pinball_loss
from sklearn.model_selection import KFold, StratifiedGroupKFold, StratifiedKFold, cross_val_score

import crc_compiler as crc

ROOT = Path(__file__).parents[2]
CLEAN = pd.read_csv(ROOT / "tests/fixtures/wild/clean.csv")
BARS = pd.read_csv(ROOT / "tests/fixtures/wild/error-bars.csv", dtype={"sample": str})
X, Y = CLEAN.drop(columns="diagnosis"), CLEAN["diagnosis"]
SD = BARS[[f"{name} error" for name in X]].to_numpy()
FIT, TUNE = (f"{command} paper.crc clean.csv --target diagnosis" for command in ("fit", "tune"))
SPECS = {
    "bars": "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)",
    "quantile": "param tau: probability = 0.8\nparam r: nonnegative = 0\nnoise ~ gaussian(0.01)\n"
    "discount f(d) = indicator(norm(d) <= r)\nregress pinball(tau)",
    "logistic": "classify logistic",
    "rbf": "kernel rbf(0.5)",
    "broken": "discount f(d) = nrom(d)",
}
COMMANDS = [
    "init",
    "check",
    "explain",
    "conjugate",
    "dual",
    "emit",
    "fit",
    "predict",
    "tune",
    "influence",
    "report",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/wild", tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "examples/paper.crc", tmp_path)
    for name, text in SPECS.items():
        (tmp_path / f"{name}.crc").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CRC_TRACEBACK", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def estimator(name="paper", **options):
    return crc.load(f"{name}.crc").estimator(**options)


# Every command


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example(run, command):
    assert f"Example: crc {command}" in run(f"{command} --help").out


def test_help_loads_no_heavy_library():
    code = "import sys, crc_compiler.cli as c; c.main(['fit', '--help']); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code]).split())
    assert b"typer" in loaded and not loaded & {b"cvxpy", b"sklearn", b"pandas", b"sympy", b"numpy"}


def test_version_and_completion(run, monkeypatch):
    assert run("--version").out == f"crc {crc.__version__}\n"
    for name, value in {"_CRC_COMPLETE": "complete_bash", "COMP_WORDS": "crc pre", "COMP_CWORD": "1"}.items():
        monkeypatch.setenv(name, value)
    assert run("").out.split() == ["predict"]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("fit paper.crc", 2, "DATA"),
        ("fit paper.crc clean.csv", 2, "--target; clean.csv has"),
        (f"{FIT} --set alpha", 2, "NAME=VALUE"),
        (f"{FIT} --set C=1 --set C=2", 2, "once for each name"),
        (f"{FIT} --set Sigma=clean.csv", 2, "Sigma=@clean.csv"),
        (f"{FIT} --tol 0", 2, "positive"),
        (f"{FIT} --cv 1", 2, "2 folds"),
        (f"{FIT} --class-weight good=2", 2, "'benign', 'malignant'"),
        (f"{FIT} --n-components 5", 2, "kernel"),
        (f"{FIT} --set alhpa=1", 1, "did you mean 'alpha'"),
        (f"{FIT} --set tol=1", 1, "unknown parameter 'tol'"),
        (f"{FIT} --set alpha=-1", 1, "'alpha' must"),
        (f"{FIT} --set Sigma=@absent.csv", 1, "cannot read absent.csv"),
        (f"{FIT} --columns alpha=area", 1, "per row"),
        (f"{FIT} --cv 50", 1, "lower --cv"),
        ("fit paper.crc clean.csv --target radius --ignore diagnosis", 1, "regress"),
        ("fit bars.crc clean.csv --target diagnosis", 1, "--columns"),
        ("fit broken.crc clean.csv --target diagnosis", 1, "broken.crc:1:17"),
        ("predict clean.csv clean.csv", 1, "no model file"),
        ("explain paper.crc --only regulariser", 2, "did you mean 'regularizer'"),
        ("conjugate -d^2", 1, "convex"),
        (f"{TUNE} --grid C=1,,2", 2, "empty value"),
        (f"{TUNE} --grid C=1 --set C=2", 2, "both"),
        (f"{TUNE} --grid C=1 --scoring acuracy", 2, "did you mean 'accuracy'"),
        (f"{TUNE} --grid alpha=1,-1", 1, "'alpha' must"),
        ("init x.crc --example papre", 2, "did you mean 'paper'"),
    ],
)
def test_a_refusal_has_its_status_and_cause(run, line, status, words):
    result = run(line, status)
    assert words in result.err
    assert not result.out


@pytest.mark.parametrize("out", ["absent/m", ".", "./clean.csv", "paper.crc", "cov.csv", "error-bars.csv"])
def test_a_bad_output_is_refused_before_the_fit(run, monkeypatch, out):
    Path("cov.csv").write_text("1,1,1,1")
    monkeypatch.setattr(crc.CRCClassifier, "fit", None)
    assert out in run(f"{FIT} --set Sigma=@cov.csv --test error-bars.csv --out {out}", 1).err


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        (KeyboardInterrupt(), 130, ""),
        (MemoryError(), 1, "out of memory"),
        (KeyError("x"), 1, "please report"),
    ],
)
def test_no_fault_shows_a_traceback(run, monkeypatch, fault, status, words):
    def fail(*_):
        raise fault

    monkeypatch.delenv("CRC_TRACEBACK")
    monkeypatch.setattr(crc, "load", fail, raising=False)
    said = run("check paper.crc", status).err.strip()
    assert words in said and "\n" not in said


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-m", "crc_compiler", "--version"], stdout=writer, stderr=-1)
    os.close(writer)
    assert ended.stderr == b""


def test_a_stream_without_greek_gets_it_spelled_out(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    run("explain paper.crc")
    assert b"rho(X)" in stream.buffer.getvalue()


def test_names_are_neither_markup_nor_escapes(run, monkeypatch):
    CLEAN.rename(columns={"area": "[/bold]\x1b[2J"}).to_csv("odd.csv", index=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = run("fit paper.crc odd.csv --target diagnosis --cv 0").out
    assert "[/bold]\\x1b[2J" in shown and "\x1b[2J" not in shown


# Specs


def test_init_writes_a_sound_spec_and_replaces_nothing(run):
    assert "paper" in run("init --list").out
    run("init")
    assert run("check model.crc").out == "model.crc: ok\n"
    assert "exists already" in run("init broken.crc", 1).err
    assert Path("broken.crc").read_text() == SPECS["broken"]


@pytest.mark.parametrize(("table", "status"), [("clean.csv", 1), ("absent/t.csv", 1), ("./new.crc", 2)])
def test_init_writes_neither_file_if_it_cannot_write_both(run, table, status):
    before = {file: file.read_bytes() for file in Path().iterdir() if file.is_file()}
    run(f"init new.crc --table {table}", status)
    assert {file: file.read_bytes() for file in Path().iterdir() if file.is_file()} == before


def test_check_goes_on_after_a_fault(run):
    result = run("check broken.crc absent.crc paper.crc", 1)
    assert result.out == "paper.crc: ok\n"
    assert "did you mean 'norm'" in result.err and "absent.crc" in result.err


def test_explain_in_each_format(run):
    spec = crc.load("paper.crc")
    assert run("explain paper.crc").out == spec.explain() + "\n"
    assert run("explain paper.crc --only regularizer").out == f"{spec.regularizer}\n"
    assert run("explain paper.crc --only regularizer --format latex").out == f"{spec.regularizer.latex()}\n"
    assert run("explain paper.crc --format json").json["regularizer"]["text"] == str(spec.regularizer)
    assert run("explain paper.crc --only regularizer --set alpha=inf").out == "0\n"


def test_conjugate_takes_a_leading_minus(run):
    assert run("conjugate -log(d)").out == f"{crc.conjugate('-log(d)')}\n"


def test_emit(run):
    run("emit paper.crc --out module.py")
    assert Path("module.py").read_text("utf-8") == run("emit paper.crc").out == crc.load("paper.crc").emit()


# Fitting


def test_fit_shows_regularizer_coefficients_and_accuracy(run):
    result, spec = run(FIT), crc.load("paper.crc")
    accuracy = cross_val_score(estimator(), X, Y, cv=StratifiedKFold(5, shuffle=True, random_state=0)).mean()
    words = " ".join(result.out.split())
    assert f"g(s) = {spec.regularizer}" in words
    assert f"radius {estimator().fit(X, Y).coef_[0, 0]:.5g}" in words
    assert f"cross-validated accuracy {accuracy:.2%}" in words
    assert not result.err and "\x1b" not in result.out


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--set alpha=1/10 --set 'C = 2'", {"alpha": 0.1, "C": 2}),
        ("--standardize --class-weight balanced", {"standardize": True, "class_weight": "balanced"}),
        (
            "--class-weight malignant=3,benign=1 --method direct",
            {"class_weight": {"malignant": 3}, "method": "direct"},
        ),
        ("--set 'Sigma={area: 3, radius: 1, smoothness: 0, texture: 2}'", {"Sigma": [1, 2, 3, 0]}),
        ("--set Sigma=@cov.csv", {"Sigma": [1, 2, 3, 0]}),
    ],
)
def test_fit_equals_the_estimator(run, flags, options):
    Path("cov.csv").write_text("area,radius,smoothness,texture\n3,1,0,2")
    found, model = run(f"{FIT} --json {flags}").json, estimator(**options).fit(X, Y)
    assert (found["rows"], found["features"]) == (72, list(X))
    assert [*found["coef"], found["intercept"]] == pytest.approx([*model.coef_[0], *model.intercept_])
    assert found["objective"] == pytest.approx(model.objective_) and found["gap"] <= 1e-6
    assert "cross_validated" not in found


@pytest.mark.parametrize(
    "table",
    [
        "r-row-names.csv", "r-write-table.txt", "german-excel.csv", "catalogue-units-row.tsv",
        "title-and-text-numbers.xlsx", "one-based.libsvm",
    ],
)  # fmt: skip
def test_a_wild_table_gives_the_same_fit(run, table):
    target = "" if "libsvm" in table else "--target diagnosis"
    found = run(f"fit paper.crc {table} {target} --json").json
    assert found["objective"] == pytest.approx(estimator().fit(X, Y).objective_)


def test_faulty_wild_tables_are_named_and_have_a_way_out(run):
    assert "line 13, column 'smoothness': '<0.05'" in run(FIT.replace("clean", "detection-limit"), 1).err
    assert "'sample' looks like an identifier" in run(FIT.replace("clean", "error-bars"), 1).err
    headless = "no-header-ids-missing.data --target 11 --id 1"
    assert "line 24" in run(f"fit paper.crc {headless}", 1).err
    result = run(f"fit paper.crc {headless} --missing drop --json --out m")
    assert result.json["rows"] == 683 and "dropped 16 rows" in result.err
    assert len(run("influence m no-header-ids-missing.data").table) == 683
    lines = run("predict m no-header-ids-missing.data --missing drop").table["line"]
    assert lines[22:24].tolist() == [23, 25]


def test_error_bars_from_columns_or_a_file_are_split_with_the_folds(run):
    pd.DataFrame(SD, columns=X.columns).iloc[:, ::-1].to_csv("sd.csv", index=False)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    accuracy = cross_val_score(estimator("bars"), X, Y, cv=folds, params={"sd": SD}).mean()
    for table in ("error-bars.csv --ignore sample --columns 'sd={} error'", "clean.csv --set sd=@sd.csv"):
        found = run(f"fit bars.crc {table} --target diagnosis --json --cv 3").json
        assert found["objective"] == pytest.approx(estimator("bars").fit(X, Y, sd=SD).objective_)
        assert found["cross_validated"]["accuracy"] == pytest.approx(accuracy)


def test_a_regression_reports_its_own_loss_and_coverage(run):
    weight, known, area = np.arange(72) % 3, X[["radius", "texture"]], X["area"]
    X.assign(n=weight).to_csv("weighted.csv", index=False)
    line = "fit quantile.crc weighted.csv --target area --features radius,texture --weight n --test clean.csv"
    found = run(f"{line} --json").json
    r = area - estimator("quantile").fit(known, area, weight).predict(known)
    assert found["training"]["loss"] == pytest.approx(
        np.average(np.maximum(0.8 * r, -0.2 * r), weights=weight)
    )
    assert found["test"]["coverage"] == pytest.approx(np.mean(r <= 1e-6))
    assert "the loss alone aims at 80.00%" in run(line).out


def test_a_warning_is_one_plain_line(run):
    said = run(f"{FIT} --set alpha=0 --set Sigma=1e9 --cv 0").err
    assert said.startswith("warning: the best model is a constant") and said.count("\n") == 1


def test_likely_slips_are_pointed_out(run):
    pd.concat([CLEAN, X.sum().to_frame().T.assign(diagnosis="Total")]).to_csv("clean.csv", index=False)
    Path("paper.crc").write_text("")
    said = run(f"{FIT} --json").err
    assert "line 74 is the sum" in said and "'Total' is in one row only" in said and "states no model" in said


def test_a_kernel_model_has_no_coefficients(run):
    found = run("fit rbf.crc clean.csv --target diagnosis --standardize --n-components 20 --json").json
    assert found["coef"] is None and 0 < found["support_vectors"] <= 20


def test_a_sparse_table_stays_sparse(run, monkeypatch):
    monkeypatch.setattr("crc_compiler.data.tables.table.Table.stays_sparse", True)
    result = run("fit paper.crc one-based.libsvm --json --cv 2 --out m")
    assert result.json["objective"] == pytest.approx(estimator().fit(X, Y).objective_)
    assert not hasattr(crc.load_model("m"), "feature_names_in_")
    assert len(run("predict m one-based.libsvm").table) == 72


def test_a_folder_gives_the_same_fit_locally_and_on_a_cluster(run):
    from distributed import LocalCluster

    Path("parts").mkdir()
    BARS[:30].to_parquet("parts/a.parquet")
    BARS[30:].to_csv("parts/b.csv", index=False)
    flags = "--target diagnosis --ignore sample --json"
    local = run(f"fit bars.crc parts {flags} --columns 'sd={{}} error' --out m").json
    assert local["objective"] == pytest.approx(estimator("bars").fit(X, Y, sd=SD).objective_)
    assert run("predict m clean.csv").table["prediction"].eq(Y).mean() > 0.8
    assert "would replace an input" in run(f"fit bars.crc parts {flags} --out parts/b.csv", 1).err
    by_name = "--features radius,area --set 'Sigma={area: 3, radius: 1}'"
    with LocalCluster(
        n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None
    ) as c:
        remote = run(f"fit paper.crc 'parts/*' {flags} {by_name} --scheduler {c.scheduler_address}").json
        assert c.scheduler.n_tasks > 0
    assert remote["objective"] == pytest.approx(
        estimator(Sigma=[1, 3]).fit(X[["radius", "area"]], Y).objective_
    )


# Tuning


@pytest.mark.parametrize("jobs", ["", "--jobs 2"])
def test_tune_keeps_groups_together_and_saves_the_best(run, jobs):
    groups = np.array([f"p{i // 4}" for i in range(72)])
    CLEAN.assign(patient=groups).to_csv("clean.csv", index=False)
    grid = "--grid 'Sigma=[9,90,9e5,1],0' --grid C=1"
    found = run(f"{TUNE} {grid} --group patient --scoring roc_auc --cv 3 --json --out m {jobs}").json
    folds = StratifiedGroupKFold(3, shuffle=True, random_state=0)
    for row, Sigma in zip(found["grid"], ([9, 90, 9e5, 1], 0), strict=True):
        areas = cross_val_score(estimator(Sigma=Sigma), X, Y, groups=groups, cv=folds, scoring="roc_auc")
        assert (row["score"], row["standard_error"]) == pytest.approx(
            (areas.mean(), areas.std(ddof=1) / 3**0.5)
        )
    assert found["best"] == max(found["grid"], key=lambda row: row["score"])["values"]
    assert crc.load_model("m").Sigma == found["best"]["Sigma"]


def test_tune_scores_every_candidate_by_the_same_loss(run):
    result = run("tune quantile.crc clean.csv --target area --features radius --grid tau=0.8,0.999 --json")
    folds, known = KFold(5, shuffle=True, random_state=0), X[["radius"]]
    pinball = make_scorer(mean_pinball_loss, alpha=0.8)
    expected = cross_val_score(estimator("quantile", tau=0.999), known, X["area"], cv=folds, scoring=pinball)
    assert result.json["grid"][1]["score"] == pytest.approx(expected.mean())
    assert result.json["best"] == {"tau": "0.8"} and "scored at its default" in result.err


def test_tune_gives_every_candidate_the_same_noise(run):
    line = f"{TUNE} --set alpha=inf --grid Sigma=0,1e6 --cv 2 --scoring f1"
    calm, noisy = (
        [row["score"] for row in run(f"{line} --json {n}").json["grid"]] for n in ("", "--noise-scale 6")
    )
    assert noisy[0] == noisy[1] < calm[0]
    assert "standard error" in run(f"{line} --noise 'uniform(1)'").out


# Saved models


def test_predict_matches_names_and_keeps_identifiers(run):
    run(f"{FIT} --cv 0 --out m")
    BARS.iloc[:, ::-1].to_csv("new.csv", index=False)
    found, model = run("predict m new.csv --id sample --scores").table, crc.load_model("m")
    assert found["sample"].tolist() == BARS["sample"].tolist()
    assert found["prediction"].tolist() == model.predict(X).tolist()
    assert found["score"].tolist() == pytest.approx(model.decision_function(X))
    run("predict m new.csv --out p.csv")
    assert Path("p.csv").read_text().split() == ["prediction", *found["prediction"]]
    assert "classify logistic" in run("predict m new.csv --probabilities", 2).err
    assert "fit again" in run("predict m new.csv --set alpha=1", 2).err


def test_predict_takes_a_model_from_python(run):
    three = np.arange(72) % 3
    (model := estimator("logistic").fit(X.to_numpy(), three)).save("m")
    np.save("new.npy", X)
    found = run("predict m new.npy --probabilities --scores").table
    np.testing.assert_allclose(found.filter(like="probability"), model.predict_proba(X.to_numpy()))
    assert list(found)[:4] == ["prediction", "score 0", "score 1", "score 2"]


def test_confidence_influence_and_report_use_the_rows_own_error_bars(run):
    from crc_compiler.analysis import guarantee, influential_rows

    run("fit bars.crc error-bars.csv --target diagnosis --id sample --columns 'sd={} error' --cv 0 --out m")
    model = crc.load_model("m")
    found = run("predict m error-bars.csv --confidence").table
    np.testing.assert_allclose(found["confidence"], guarantee(model, X, sd=SD).confidence)
    assert "radius error" in run("predict m clean.csv --confidence", 1).err
    assert run("predict m clean.csv --confidence --set sd=0").table["confidence"].eq(1).all()
    top, ranking = run("influence m error-bars.csv --top 3").table, influential_rows(model, X, Y, sd=SD)[:3]
    assert top["sample"].tolist() == BARS["sample"][ranking["row"]].tolist()
    assert top["line"].tolist() == (ranking["row"] + 2).tolist()
    run("report m error-bars.csv --out page.html")
    assert top["sample"][0] in Path("page.html").read_text("utf-8")


def test_confidence_of_a_regression_is_an_interval(run):
    run("fit quantile.crc clean.csv --target area --features radius --cv 0 --out m")
    found, slope = run("predict m clean.csv --confidence --level 0.9").table, crc.load_model("m").coef_[0]
    np.testing.assert_allclose(found["score_upper"] - found["prediction"], 1.644854 * 0.1 * slope, rtol=1e-5)
