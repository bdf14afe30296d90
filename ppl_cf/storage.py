"""One file for a fitted model: a zip of NumPy arrays and a JSON header. Reading it runs no code."""

import dataclasses
import json
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppl_cf.errors import DataError

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """A kind of saved file. Its content nests dicts, lists, tuples, arrays, tensors, plain values and records.

    Attributes
    ----------
    name : str
        Written into the file, to tell it from other kinds.
    writer : str
        The public method that writes it, for messages.
    version : int
        The version that is written. Earlier ones are read too.
    records : dict
        The only dataclasses and named tuples that a file can hold, by their tags. A tag stays the same when its
        class is renamed; a change to a field makes a new version.
    upgrades : dict
        For some tags, a function from the fields that any earlier version wrote to the present ones.
    """

    name: str
    writer: str
    version: int
    records: Mapping[str, type]
    upgrades: Mapping[str, Callable[[Fields], Fields]] = dataclasses.field(default_factory=dict)

    def write(self, path: str | os.PathLike[str], content: Fields) -> None:
        """Write beside `path` and rename, so that a failure leaves any earlier file whole."""
        arrays: Fields = {}
        header = json.dumps({"format": self.name, "version": self.version, "content": self._flatten(content, arrays)})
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

    def read(self, path: str | os.PathLike[str]) -> Fields:
        """What `write` was given."""
        with Path(path).open("rb") as file:
            try:
                arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
                header = json.loads(arrays["header"].tobytes())
                version = {self.name: header["version"]}[header["format"]]
                if version <= self.version:
                    upgrades = self.upgrades if version < self.version else {}
                    return self._rebuild(header["content"], arrays, upgrades)
            except Exception as error:  # zipfile, zlib, NumPy and json each have their own
                raise self.damaged(path) from error
        raise DataError(
            f"{str(path)!r} has format version {version}, from a newer ppl_cf; this one reads up to version "
            f"{self.version}. Upgrade ppl-cf."
        )

    def damaged(self, path: str | os.PathLike[str]) -> DataError:
        return DataError(
            f"{str(path)!r} is damaged, or was not written by {self.writer}. Copy it again, or fit and save anew."
        )

    def _flatten(self, value: Any, arrays: Fields) -> Any:
        for tag, record in self.records.items():
            if type(value) is record:
                names = getattr(record, "_fields", None) or [field.name for field in dataclasses.fields(record)]
                return {"record": tag, **self._flatten({name: getattr(value, name) for name in names}, arrays)}
        if isinstance(value, torch.Tensor):
            return {"tensor": self._flatten(value.numpy(force=True), arrays)}
        if isinstance(value, np.ndarray):
            name = str(len(arrays))
            arrays[name] = value
            return {"array": name}
        if isinstance(value, dict):
            return {"items": {key: self._flatten(item, arrays) for key, item in value.items()}}
        if type(value) is tuple:
            return {"tuple": self._flatten(list(value), arrays)}
        if isinstance(value, list):
            return [self._flatten(item, arrays) for item in value]
        if isinstance(value, tuple):
            raise TypeError(f"{type(value).__name__} has no tag in {self.name}.")
        return value.item() if isinstance(value, np.generic) else value

    def _rebuild(self, value: Any, arrays: Any, upgrades: Mapping[str, Callable[[Fields], Fields]]) -> Any:
        match value:
            case list():
                return [self._rebuild(item, arrays, upgrades) for item in value]
            case {"array": name}:
                return arrays[name]
            case {"tensor": {"array": name}}:
                return torch.tensor(arrays[name])
            case {"tuple": items}:
                return tuple(self._rebuild(items, arrays, upgrades))
            case {"record": tag, "items": items}:
                fields = self._rebuild({"items": items}, arrays, upgrades)
                return self.records[tag](**(upgrades[tag](fields) if tag in upgrades else fields))
            case dict():
                return {key: self._rebuild(item, arrays, upgrades) for key, item in value["items"].items()}
        return value
