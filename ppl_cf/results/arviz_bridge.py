"""Everything that differs between ArviZ 0.23 and 1.x. ArviZ is slow to import, so it loads on first use."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

_WITHOUT_DRAWS = ("observed_data", "constant_data")


def to_arviz(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, list[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """Pack arrays into the container that the installed ArviZ accepts.

    Arrays start with (chain, draw), except in the groups of data. `dims` names a variable's further axes.
    """
    import xarray

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.x on import
        import arviz

    datasets, axes = {}, {"chain", "draw", *(axis for named in (dims or {}).values() for axis in named)}
    for group, arrays in groups.items():
        leading = [] if group in _WITHOUT_DRAWS else ["chain", "draw"]
        variables = {}
        for name, array in arrays.items():
            label = name.replace("/", "\N{DIVISION SLASH}")  # a DataTree reads a slash as a path
            while label in axes:  # xarray would take it for that axis's labels
                label += "_"
            unnamed = [f"{label}_dim_{axis}" for axis in range(np.ndim(array) - len(leading))]
            named = (dims or {}).get(name, [])
            variables[label] = ([*leading, *named, *unnamed[len(named) :]], array)
        dataset = xarray.Dataset(variables)
        ticks = {dim: (coords or {}).get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
        if variables:
            datasets[group] = dataset.assign_coords(ticks)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)  # type: ignore[arg-type, unused-ignore]
    return xarray.DataTree.from_dict(datasets)
