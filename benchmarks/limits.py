"""How long after `max_time`, and after Ctrl-C, each solver ends a large fit: python benchmarks/limits.py"""

import signal
import threading
import time
import warnings
from contextlib import suppress

from common import few_matter, header, row

import crc_compiler as crc

LIMIT = 2.0
BALL = "discount f(d) = indicator(norm(d) <= 0.1)"
BARS = "param sd: vector per row = 0.1 * abs(row.x)\n"
ELLIPSOIDS = BARS + "discount f(d) = indicator(norm(d / sd) <= 1)"
CASES = {
    "kernel": ("kernel rbf(0.05)", (20_000, 20), {}),
    "Nyström, 4,000 components": ("kernel rbf(0.05)", (20_000, 20), {"n_components": 4000}),
    "newton": ("discount f(d) = indicator(abs(d) <= 0.02)", (8000, 3000), {}),
    "screened": (BARS + "risk rho(X) = cvar(X, 0.9)\nnoise ~ uniform(sd)", (20_000, 10), {}),
    "direct": (ELLIPSOIDS, (20_000, 50), {"method": "direct"}),
    "SCS": (ELLIPSOIDS, (20_000, 30), {"method": "direct", "solver": "SCS"}),
    "ECOS": (BALL, (20_000, 100), {"method": "direct", "solver": "ECOS"}),
}


def overrun(estimator, X, y):
    start = time.perf_counter()
    with suppress(KeyboardInterrupt):
        estimator.fit(X, y)
    return f"{time.perf_counter() - start - LIMIT:.1f} s"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("solver", "rows × features", f"past `max_time={LIMIT:g}`", "past Ctrl-C")
    for name, (text, shape, options) in CASES.items():
        spec, (X, y) = crc.compile(text), few_matter(*shape)
        limited = overrun(spec.estimator(max_time=LIMIT, **options), X, y)
        timer = threading.Timer(LIMIT, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
        timer.start()
        interrupted = overrun(spec.estimator(**options), X, y)
        timer.cancel()
        row(name, "{:,} × {:,}".format(*shape), limited, interrupted)
