import numpy as np
import pandas as pd
import pytest

import ppl_cf as cf

SHOP = "region -> price -> visits -> revenue; price -> revenue; price -> bought; price -> tip; price -> stars"


def shop(rows, seed, factor=1.0):
    """Every kind of column. The same seed gives the same customers, whatever the prices are multiplied by."""
    rng = np.random.default_rng(seed)
    region = rng.choice(["north", "south", "west"], rows)
    price = factor * np.exp(2 + 0.3 * (region == "south") + 0.3 * rng.normal(size=rows))
    bought, tips, size, stars, spend = rng.random(rows), rng.random(rows), *rng.normal(size=(3, rows))
    visits = rng.poisson(40 / price * rng.gamma(4, 1 / 4, rows))
    return pd.DataFrame(
        {
            "id": range(rows),
            "region": region,
            "price": price,
            "bought": np.where(bought < 1 / (1 + price / 8), "yes", "no"),
            "tip": (tips < 0.6) * price * np.exp(0.3 * size),
            "stars": np.round(7 - 2 * np.log(price) + stars).clip(1, 5),
            "visits": visits,
            "revenue": price * (1 + visits) * np.exp(0.2 * spend),
        }
    )


@pytest.fixture(scope="session")
def make_shop():
    return shop


@pytest.fixture(scope="session")
def learned_shop():
    return cf.SCM.from_data(SHOP, shop(1500, 0), noise="monotone", seed=0, progress_bar=False)
