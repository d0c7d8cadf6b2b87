"""Fit seeded random specs, and compare each with cvxpy: python benchmarks/sweep.py [COUNT [FIRST]]"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from common import header, row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from crossings import crossing, verdict

SLOWEST = 10

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=500)
    parser.add_argument("first", nargs="?", type=int, default=1000, help="the first seed")
    settings = parser.parse_args()
    verdicts = {}
    for seed in range(settings.first, settings.first + settings.count):
        verdicts[seed] = found = verdict(seed)
        if found.kind != "certified":
            print(f"seed {seed}: {found}\n    {crossing(seed)}", file=sys.stderr)
    kinds = ("certified", "unchecked", "uncertified", "wrong", "crashed")
    counts = Counter(found.kind for found in verdicts.values())
    routes = Counter(found.route for found in verdicts.values())
    header("fits", *kinds, "routes")
    row(settings.count, *(counts[kind] for kind in kinds), dict(routes))
    header("seed", "seconds", "solver", "fit")
    for seed in sorted(verdicts, key=lambda seed: -verdicts[seed].seconds)[:SLOWEST]:
        row(seed, f"{verdicts[seed].seconds:.1f}", verdicts[seed].route, crossing(seed))
