"""One file for a fitted model: a zip of NumPy arrays and a JSON header. Reading it runs no code."""

import dataclasses
import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from ppl_cf.effects import terms
from ppl_cf.effects.arms import Arms
from ppl_cf.effects.covariates import Categorical, Covariates, Numeric
from ppl_cf.effects.overlap import Overlap
from ppl_cf.effects.posterior import Posterior
from ppl_cf.effects.representation import Additive, Curve, Ensemble, Kernel, Representation, Surface
from ppl_cf.effects.table import Schema, Units
from ppl_cf.errors import DataError

FORMAT, VERSION = "ppl_cf.EffectModel", 1
# The only classes that a file can name. Renaming one, or one of its fields, changes the format.
_RECORDS: dict[str, type] = {
    record.__name__: record
    for record in (
        Additive,
        Arms,
        Categorical,
        Covariates,
        Curve,
        Ensemble,
        Kernel,
        Numeric,
        Overlap,
        Posterior,
        Representation,
        Schema,
        Surface,
        Units,
    )
}


def write(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    """Write beside `path` and rename, so that a failure leaves any earlier file whole."""
    arrays: dict[str, Any] = {}
    header = json.dumps({"format": FORMAT, "version": VERSION, "content": _flatten(content, arrays)})
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {str(target)!r}: its folder does not exist.")
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            np.savez_compressed(file, header=np.frombuffer(header.encode(), dtype=np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `write` was given."""
    with Path(path).open("rb") as file:
        try:
            arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(arrays["header"].tobytes())
            version = {FORMAT: header["version"]}[header["format"]]
            if version <= VERSION:
                return _rebuild(header["content"], arrays)
        except Exception as error:  # zipfile, zlib, NumPy and json each have their own
            raise damaged(path) from error
    raise DataError(
        f"{str(path)!r} has format version {version}, from a newer ppl_cf; this one reads up to version {VERSION}. "
        "Upgrade ppl-cf."
    )


def damaged(path: str | os.PathLike[str]) -> DataError:
    return DataError(
        f"{str(path)!r} is damaged, or was not written by EffectModel.save. Copy it again, or fit and save anew."
    )


def _flatten(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = value
        return {"array": name}
    if dataclasses.is_dataclass(value):
        fields = vars(value) | ({"products": terms.pack(value.products)} if isinstance(value, Representation) else {})
        return {"record": type(value).__name__, **_flatten(fields, arrays)}
    if isinstance(value, dict):
        return {"items": {key: _flatten(item, arrays) for key, item in value.items()}}
    if isinstance(value, list):
        return [_flatten(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _rebuild(value: Any, arrays: Any) -> Any:
    if isinstance(value, list):
        return [_rebuild(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    items = {key: _rebuild(item, arrays) for key, item in value["items"].items()}
    if value.get("record") == Representation.__name__:
        items["products"] = terms.unpack(items["products"])
    return _RECORDS[value["record"]](**items) if "record" in value else items
