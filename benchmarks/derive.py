"""The time to derive each conjugate of the test cases, from its text to its cone form."""

import json
import statistics
import time
from pathlib import Path

import crc_compiler as crc

if __name__ == "__main__":
    cases = json.loads((Path(__file__).parent.parent / "tests/data/cases/conjugates.json").read_text())
    crc.conjugate("d^2 + abs(d) + 7")  # imports aside
    seconds = {}
    for case in cases:
        start = time.perf_counter()
        g = crc.conjugate(case["f"])
        str(g), g._shown.function.lowered
        seconds[case["id"]] = time.perf_counter() - start
        print(f"{seconds[case['id']]:6.2f} s  {case['id']}")
    slowest = max(seconds, key=seconds.get)
    print(f"median {statistics.median(seconds.values()):.2f} s; slowest {seconds[slowest]:.2f} s ({slowest})")
