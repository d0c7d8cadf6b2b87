"""The report, as text and in a real browser."""

import base64
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import crc_compiler as crc
from crc_compiler import analysis
from crc_compiler.api.evidence import write_report
from crc_compiler.errors import DataError

NAMES = ["<script>", r"cost $\frac$", "<b>体重</b>"]
SPEC = """# </pre><script>document.title = 1</script>
param alpha: nonnegative = 0.2
let size(d) = norm(d / {"<script>": 0.3, "cost $\\frac$": 0.2, "<b>体重</b>": 0.1})
discount f(d) = alpha * size(d) if size(d) <= 1 else inf
"""
random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(61, 3)), columns=NAMES)
TARGET = X @ [2, -1, 0.5] + random.normal(size=61)
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
# The page runs no script, so a frame around it takes the measurements.
FRAME = """<iframe src="report.html" width="%d" height="800" onload="
const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
document.body.textContent = JSON.stringify({
  cells: all('td').map(cell => cell.textContent), injected: all('script, b').length,
  pictures: all('img').map(picture => picture.naturalWidth > 0),
  formulas: all('math').map(m => m.namespaceURI.endsWith('MathML') && m.getBoundingClientRect().width > 0),
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  fetched: this.contentWindow.performance.getEntriesByType('resource').length,
})"></iframe>"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    model = crc.compile(SPEC).estimator(C=0.1).fit(X, TARGET > 0)
    write_report(model, X, TARGET > 0, path, ids=[f"<b>{i}" for i in range(61)])
    return path


def picture_texts(path):
    pictures = re.findall(r"base64,([^\"]+)", path.read_text(encoding="utf-8"))
    return [text.strip() for p in pictures for text in ElementTree.fromstring(base64.b64decode(p)).itertext()]


def test_names_stay_text_and_nothing_is_fetched(page):
    text = page.read_text(encoding="utf-8")
    assert not re.search(r"<script|<b>|https?:|Not shown", text)
    assert {*NAMES, "plain model", "simulated"} <= set(picture_texts(page))


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.parametrize("width", [1200, 340])
def test_in_a_browser(page, width, tmp_path):
    (frame := page.with_name(f"frame{width}.html")).write_text(FRAME % width)
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom",
        f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]  # fmt: skip
    shown = subprocess.run([BROWSER, *flags, frame.as_uri()], capture_output=True, timeout=120, check=True)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown.stdout.decode(), re.S)[1]))
    assert set(NAMES) <= set(seen["cells"]) and seen["injected"] == seen["fetched"] == seen["overflow"] == 0
    assert seen["pictures"] == [True] * 8 and len(seen["formulas"]) > 10 and all(seen["formulas"])


def test_a_loaded_kernel_regression_says_what_does_not_apply(tmp_path):
    spec = "regress huber(1)\nkernel rbf(0.2) in feature space\nnoise ~ gaussian(0.01)\n"
    spec += "discount f(d) = 9 * norm(d)^2"
    crc.compile(spec).estimator().fit(X, TARGET).save(tmp_path / "m.crcmodel")
    write_report(crc.load_model(tmp_path / "m.crcmodel"), X, TARGET, path := tmp_path / "r.html")
    assert re.findall("Not shown: (.{16})", path.read_text(encoding="utf-8")) == ["Theorems 2 and 3"]
    assert {"plain model", "mean loss"} <= set(picture_texts(path))


def test_other_rows_get_no_influence_and_bad_input_no_file(tmp_path):
    model, path = (
        crc.compile(SPEC).estimator().fit(X, labels := X.to_numpy().argmax(axis=1)),
        tmp_path / "r.html",
    )
    with pytest.raises(DataError, match="feature_names must"):
        write_report(model, X, labels, path, feature_names=["a"])
    assert not list(tmp_path.iterdir())
    write_report(model, X[:20], labels[:20], path)
    assert path.read_text(encoding="utf-8").count("not the rows that the model was fitted on") == 2


def test_plots_draw_the_functions_on_the_given_axes():
    model = crc.compile("discount f(d) = 2 * norm(d)^2").estimator().fit(X, TARGET > 0)
    for plot, factor in ((analysis.plot_discount, 2), (analysis.plot_regularizer, 1 / 8)):
        ax = Figure().subplots()
        assert plot(model, X, ax=ax) is ax
        lengths, values = ax.lines[0].get_data()
        assert values == pytest.approx(factor * lengths**2)
