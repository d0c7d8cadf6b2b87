"""Count how fits on ill-conditioned tables end: python benchmarks/certificates.py [COUNT [FIRST]]"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from common import header, row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from awkward import verdict

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=1000)
    parser.add_argument("first", nargs="?", type=int, default=10_000, help="the first seed")
    settings = parser.parse_args()
    counts = Counter()
    for seed in range(settings.first, settings.first + settings.count):
        kind, _, fault = verdict(seed).partition(":")
        counts[kind] += 1
        if fault:
            print(f"seed {seed}:{fault}", file=sys.stderr)
    kinds = ("certified", "uncertified", "no optimum", "false")
    header("fits", *kinds)
    row(settings.count, *(counts[kind] for kind in kinds))
