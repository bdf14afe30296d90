import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ppl_cf as cf

SAVED = Path(__file__).with_name("saved")


def rewrite(path, **changes):
    with np.load(path) as archive:
        arrays = dict(archive)
    with path.open("wb") as file:
        np.savez(file, **arrays | changes)


def header(path, edit):
    with np.load(path) as archive:
        return np.frombuffer(edit(archive["header"].tobytes().decode()).encode(), dtype=np.uint8)


@pytest.fixture
def path(tmp_path):
    copy = tmp_path / "model"
    copy.write_bytes((SAVED / "version_1.npz").read_bytes())
    return copy


@pytest.mark.parametrize("name", ["clinic", "trial", "events"])
def test_round_trip(request, name, tmp_path):
    model = request.getfixturevalue(name).model
    model.save(tmp_path / "model.cf")
    assert [file.name for file in tmp_path.iterdir()] == ["model.cf"]
    assert repr(cf.EffectModel.load(tmp_path / "model.cf").summary()) == repr(model.summary())


def test_version_1_still_predicts_the_same(path):
    rows, model = pd.read_csv(SAVED / "version_1.csv"), cf.EffectModel.load(path)
    found = np.column_stack([model.effect(rows), *model.effect_interval(rows)])
    assert np.allclose(found, rows[["effect", "lower", "upper"]], atol=1e-4)


def test_version_2_still_predicts_the_same():
    rows, model = pd.read_csv(SAVED / "version_2.csv"), cf.EffectModel.load(SAVED / "version_2.npz")
    found = np.column_stack([model.effect(rows), *model.effect_interval(rows), model.counterfactual(rows)["mean"]])
    assert np.allclose(found, rows[["effect", "lower", "upper", "counterfactual"]], rtol=1e-4, atol=1e-4)
    assert model.summary().family == "positive"


@pytest.mark.parametrize("version", [1, 2])
def test_no_row_is_saved_unless_asked_for(clinic, path, version):
    model = clinic.model if version == 2 else cf.EffectModel.load(path)
    rows, x = clinic.frame if version == 2 else pd.read_csv(SAVED / "version_1.csv"), model.units_.x
    model.save(path)
    with np.load(path) as archive:
        saved = np.concatenate([array.ravel() for array in archive.values()])
    assert np.isin(x[0], saved).mean() < 0.1 and np.isin(model.units_.y, saved).mean() < 0.1
    loaded = cf.EffectModel.load(path)
    assert np.allclose(loaded.effect_interval(rows), model.effect_interval(rows), atol=1e-3)
    assert loaded.ate_interval() == pytest.approx(model.ate_interval())
    with pytest.raises(cf.DataError, match="with_rows=True"):
        loaded.effect()
    model.save(path, with_rows=True)
    assert np.array_equal(cf.EffectModel.load(path).effect(), model.effect())


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    model, before = cf.EffectModel.load(path), path.read_bytes()

    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez_compressed", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-500]),
    "overwritten": lambda path: path.write_bytes((whole := path.read_bytes())[:9000] + bytes(99) + whole[9099:]),
    "pickled array": lambda path: rewrite(path, **{"0": np.array([{}], dtype=object)}),
    "other class": lambda path: rewrite(path, header=header(path, lambda text: text.replace('"Units"', '"Path"'))),
    "wrong shapes": lambda path: rewrite(path, **{str(name): np.zeros(3) for name in range(20)}),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_files(path, damage):
    damage(path)
    with pytest.raises(cf.DataError, match="damaged"):
        cf.EffectModel.load(path)


def test_newer_file(path):
    rewrite(path, header=header(path, lambda text: json.dumps(json.loads(text) | {"version": 99})))
    with pytest.raises(cf.DataError, match=r"version 99.*Upgrade"):
        cf.EffectModel.load(path)
