"""Limits, correlated replicates and a logistic regression's results, from a table to what is printed."""

import re
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from known_truths import LINE, LOGIT
from matplotlib.figure import Figure
from scipy import optimize, stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from support import ROOT

import crc_compiler as crc
from crc_compiler import analysis

RANDOM = np.random.default_rng(0)
RUNOFF = RANDOM.uniform(0, 4, 80).round(2)
ZINC = np.maximum(RANDOM.normal(1.5 + 1.8 * RUNOFF).round(2), 4)
BELOW = ZINC == 4
TABLE = pd.DataFrame({"runoff": RUNOFF, "zinc": ZINC})
SHARED = ROOT.parent / "shared/data"
FLAGGED = 'param below per row from "cens"\nmeasured y upper limit below\n'
BARS = 'param sy: nonnegative per row from "zinc_err"\nmeasured y ~ gaussian(sy^2)\n'
NO_SUBSTITUTE = r"--na|--missing|--categorical|plain number|drop"


def deviance(point):
    z = (ZINC - point[0] * RUNOFF - point[1]) / np.exp(point[2])
    return -np.where(BELOW, stats.norm.logcdf(z), stats.norm.logpdf(z) - point[2]).mean()


TOBIT = optimize.minimize(deviance, [1, 1, 0])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CRC_TRACEBACK", "1")


@pytest.fixture
def fit(run):
    def fit(spec, table, flags="", status=0, target="zinc"):
        Path("m.crc").write_text(spec)
        if isinstance(table, pd.DataFrame):
            table.to_csv("t.csv", index=False)
            table = "t.csv"
        return run(f"fit m.crc {table} --target {target} --json {flags}", status)

    return fit


def spelled(cell):
    return TABLE.assign(zinc=np.where(BELOW, cell, ZINC.astype(str)))


def assert_is_tobit(found):
    assert [*found["coef"], found["intercept"]] == pytest.approx(TOBIT.x[:2], abs=2e-3)


@pytest.mark.parametrize("cell", ["<4.0", "< 4", "≤4", "<=4", "ND<4.0", "ND (4)", "4.0 U", "less than 4"])
def test_every_spelling_of_a_limit_gives_the_tobit_fit(fit, cell):
    result = fit("measured y\n" + LINE, spelled(cell))
    assert_is_tobit(result.json)
    assert result.json["training"] == pytest.approx({"log_loss": TOBIT.fun}, abs=1e-4)
    assert f"{BELOW.sum()} upper limits in column 'zinc'" in result.err


def test_other_files_give_it_too(fit):
    spec = "measured y\n" + LINE
    Path("german.csv").write_text(spelled("<4.0").to_csv(sep=";", index=False).replace(".", ","))
    book = openpyxl.Workbook()
    for row in [TABLE.columns.tolist(), *TABLE.to_numpy().tolist()]:
        book.active.append(row)
        book.active.cell(book.active.max_row, 2).number_format = '"<"0.0' if row[1] == 4 else "0.0"
    book.save("t.xlsx")
    Path("parts").mkdir()
    spelled("<4")[BELOW].to_csv("parts/a.csv", index=False)
    TABLE[~BELOW].to_csv("parts/b.csv", index=False)
    for source in ("german.csv", "t.xlsx", "parts"):
        assert_is_tobit(fit(spec, source).json)
    mirrored = fit(spec, TABLE.assign(zinc=np.where(BELOW, "> -4", (-ZINC).astype(str)))).json
    assert mirrored["coef"] == pytest.approx(-TOBIT.x[:1], abs=2e-3)


@pytest.mark.parametrize(("yes", "no"), [(1, 0), ("True", "False"), ("<", ""), ("Y", "N")])
def test_a_column_may_flag_them(fit, yes, no):
    table = TABLE.assign(cens=np.where(BELOW, yes, no))
    found = fit(FLAGGED + LINE, table, "--cv 2 --test t.csv").json
    assert_is_tobit(found)
    assert (
        found["test"]["log_loss"]
        < found["cross_validated"]["log_loss"]
        < found["baseline"]["test"]["log_loss"]
    )
    assert "'measured y upper limit below'" in fit(LINE, table, "--ignore cens").err


def test_a_limit_needs_no_bar(fit):
    bars = np.where(BELOW, np.nan, 0.01)
    assert_is_tobit(fit(BARS + LINE, spelled("<4").assign(zinc_err=bars)).json)
    flagged = BARS.strip() + ' upper limit below\nparam below per row from "cens"\n'
    assert_is_tobit(fit(flagged + LINE, TABLE.assign(zinc_err=bars, cens=BELOW)).json)
    unmarked = fit(BARS + LINE, TABLE.assign(zinc_err=bars))
    assert_is_tobit(unmarked.json)
    assert "no error bar are its smallest" in unmarked.err


@pytest.mark.parametrize(
    ("spec", "table", "flags", "message"),
    [
        ("", spelled("<4"), "", "'<4' is a limit.*add the line 'measured y'"),
        ("measured y\n", TABLE.assign(runoff=["<1", *RUNOFF[1:]]), "", "add the line 'measured x'"),
        ("measured y\n", spelled("ND"), "", "'ND' is a limit.*such as <0.5"),
        ("measured y\n", spelled("<4").assign(who=np.arange(80) // 2), "--replicates who", "has no mean"),
        (BARS, TABLE.assign(zinc_err=np.resize([1, np.nan], 80)), "", "line 3.*missing error bar.*<4.0"),
        (FLAGGED, TABLE.assign(cens=np.where(BELOW, ">", "")), "", "'>' is no flag of such a limit"),
    ],
)
def test_refusals_advise_no_substitute(fit, spec, table, flags, message):
    error = fit(spec + LINE, table, flags, 1).err
    assert re.search(message, error) and not re.search(NO_SUBSTITUTE, error)


def test_the_starter_takes_a_laboratory_s_table_to_a_report(run):
    run("init lab.crc --example detection_limits --table lab.csv")
    found = run("fit lab.crc lab.csv --target zinc --out m --json").json
    assert [*found["coef"], found["scatter"]] == pytest.approx([0.12, 1.5, 1.2], rel=0.25)
    with pytest.warns(crc.CRCWarning, match="is a limit"):
        rows = crc.read_table("lab.csv")
    model, zinc = crc.load_model("m"), rows.pop("zinc")
    assert run("predict m lab.csv").table.prediction.to_numpy() == pytest.approx(model.predict(rows))
    assert (model.true_values(rows)[rows.lead == "<1.8", 1] < 1.8).all()
    lines = analysis.plot_fit(model, rows, zinc, Figure().subplots()).lines
    assert [len(line.get_xdata()) for line in lines if line.get_label() == "limits"] == [
        sum("<" in c for c in zinc)
    ]
    assert (
        "use --scoring log_loss" in run("tune lab.crc lab.csv --target zinc --grid C=1 --scoring r2", 1).err
    )
    run("report m lab.csv")
    page = Path("report.html").read_text()
    assert "It is better than the baseline" in page and "Not shown" not in page


@pytest.mark.parametrize("of_target", ["", "param sy: nonnegative per row\nmeasured y ~ gaussian(sy^2)\n"])
def test_replicates_keep_the_covariance_of_their_errors(fit, run, of_target):
    random, who = np.random.default_rng(0), np.arange(3000) // 2
    true, visit = random.normal(size=(2, 1500))[:, who], random.normal(0, 1.5, 3000)
    x, y = random.normal(true + visit, 0.3)
    spec = "param sd: vector per row\nmeasured x ~ gaussian(sd^2)\n" + of_target + LINE
    found = fit(spec, pd.DataFrame({"who": who, "x": x, "zinc": y}), "--replicates who --out m").json
    pairs = np.reshape([x, y], (2, 1500, 2))
    true = np.cov(pairs.mean(axis=2)) - np.cov(pairs[..., 0] - pairs[..., 1]) / 4
    assert found["coef"] == pytest.approx([true[0, 1] / true[0, 0]], abs=0.01)
    assert len(run("influence m t.csv --target zinc").table) == 1500


def test_a_logistic_regression_has_the_results_of_a_statistician(fit, run):
    sites = np.resize(["north", "east", "south"], 80)
    table = pd.DataFrame({"runoff": RUNOFF, "site": sites, "high": RANDOM.logistic(RUNOFF) > 2})
    found = fit(LOGIT, table, "--categorical site --intervals --out m", target="high").json
    X = pd.get_dummies(table[["runoff", "site"]], drop_first=True)
    peer = LogisticRegression(C=1e9, tol=1e-10).fit(X, table.high)
    chances = peer.predict_proba(X)[:, 1]
    assert found["features"] == ["runoff", "site=north", "site=south"]
    assert found["odds_ratios"] == pytest.approx(np.exp(peer.coef_[0]), rel=1e-2)
    assert np.isfinite(np.array(found["intervals"]["se"], float)).all()
    scores = [found["training"][name] for name in ("log_loss", "auc")]
    assert scores == pytest.approx(
        [log_loss(table.high, chances), roc_auc_score(table.high, chances)], abs=1e-3
    )
    assert run("predict m t.csv --probabilities").table.iloc[:, -1].to_numpy() == pytest.approx(
        chances, abs=1e-3
    )
    run("report m t.csv")
    page = Path("report.html").read_text()
    ends = re.search(rf"<td>{found['odds_ratios'][0]:.4g}</td><td>(\S+) to (\S+)</td>", page).groups()
    expected = [found["intervals"][end][0] for end in ("lower", "upper")]
    assert np.log(np.array(ends, float)) == pytest.approx(expected, rel=0.4)
    assert "calibration" in page and "AUC" in page


def test_a_reference_level_goes_with_filled_gaps(fit):
    table = TABLE.assign(site=np.resize(["a", "b", "c", None], 80))
    levels = pd.get_dummies(table.site, dtype=float).mask(table.site.isna(), 1 / 3)
    peer = LinearRegression().fit(np.column_stack([RUNOFF, levels.b, levels.c]), ZINC)
    assert fit(LINE, table, "--categorical site --missing mean").json["coef"] == pytest.approx(
        peer.coef_, abs=1e-4
    )


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real tables")
def test_real_tables(fit):
    wells = pd.read_csv(SHARED / "measured/tce.csv").rename(columns={"TCECen": "cens"})
    found = fit(
        FLAGGED + LINE, wells.assign(zinc=np.log(wells.TCEConc)), "--features PopDensity,PctIndLU,Depth"
    )
    assert found.json["coef"] == pytest.approx([0.251, 0.0406, -0.00437], rel=3e-3)
    shutil.copy(SHARED / "measured/framingham.csv", "f.csv")
    found = fit((ROOT / "examples/measured.crc").read_text(), "f.csv", "--replicates id", target="disease")
    assert found.json["coef"][1] == pytest.approx(1.91, abs=0.03)
