"""Writes the two simulated tables of this folder."""

from pathlib import Path

import numpy as np
import pandas as pd

random = np.random.default_rng(0)


def observed(name, true, bars):
    bars = bars.round(3)
    return {name: (true + bars * random.normal(size=len(true))).round(3), f"{name}_err": bars}


def galaxies(count=120):
    """mass = 8 + 4·speed, with a scatter of 0.3. Both are logarithms."""
    speed = 0.2 * random.normal(size=count)
    mass = 8 + 4 * speed + 0.3 * random.normal(size=count)
    return pd.DataFrame(
        observed("speed", speed, 0.09 * random.lognormal(0, 0.5, count))
        | observed("mass", mass, 0.2 * random.lognormal(0, 0.5, count))
    )


def sources(count=600):
    """Four magnitudes that rise and fall together. Quasars are bluer. A tenth of the values is missing."""
    quasar, brightness = random.random(count) < 0.4, 19 + random.normal(size=count)
    table = pd.DataFrame()
    for band, colour in zip("ugri", (-0.6, -0.2, 0.1, 0.3), strict=True):
        true = brightness + colour * quasar + 0.2 * random.normal(size=count)
        pair = pd.DataFrame(observed(band, true, 0.15 * random.lognormal(0, 1, count)))
        table[pair.columns] = pair.mask(pd.Series(random.random(count) < 0.1), axis=0)
    return table.assign(kind=np.where(quasar, "quasar", "star"))


if __name__ == "__main__":
    galaxies().to_csv(Path(__file__).with_name("galaxies.csv"), index=False)
    sources().to_csv(Path(__file__).with_name("sources.csv"), index=False)
