"""Writes the simulated tables of this folder."""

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


def streams(count=150):
    """zinc = 1 + 0.12·paved + 1.5·lead, with a scatter of 1.2. Two laboratories have their own limits."""
    paved = random.normal(30, 9, count).round()
    lead = 1.2 + 0.04 * paved + 0.6 * random.normal(size=count)
    zinc = 1 + 0.12 * paved + 1.5 * lead + 1.2 * random.normal(size=count)

    def reported(values, limits):
        return [
            f"<{limit}" if value < limit else f"{value:.2f}"
            for value, limit in zip(values, limits, strict=True)
        ]

    return pd.DataFrame(
        {
            "paved": paved.astype(int),
            "lead": reported(lead, np.full(count, 1.8)),
            "zinc": reported(zinc, random.choice([6.0, 8.0], count)),
        }
    )


if __name__ == "__main__":
    galaxies().to_csv(Path(__file__).with_name("galaxies.csv"), index=False)
    sources().to_csv(Path(__file__).with_name("sources.csv"), index=False)
    streams().to_csv(Path(__file__).with_name("streams.csv"), index=False)
