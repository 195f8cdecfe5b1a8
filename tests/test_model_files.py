import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from helpers import get_saved_bytes

import flambe_rl as fl
from flambe_rl.storage import container
from flambe_rl.storage.container import load_tree, save_tree


@pytest.mark.parametrize("name", ["lock_model", "lake_model"])
def test_loaded_model_equals_saved_model(name, request, tmp_path):
    model = request.getfixturevalue(name)
    model.save(str(tmp_path / "model"))
    loaded = fl.load(str(tmp_path / "model"))
    obs = model.codec.decode(model.mdp.steps[0].outcomes.x)
    inputs = obs, np.arange(len(obs)) % 4, 1
    assert (loaded.summary, loaded.plan().value) == (model.summary, model.plan().value)
    np.testing.assert_array_equal(loaded.features(*inputs), model.features(*inputs))
    np.testing.assert_array_equal(loaded.sample(*inputs, seed=0)[0], model.sample(*inputs, seed=0)[0])
    assert get_saved_bytes(loaded, tmp_path) == (tmp_path / "model").read_bytes()


def test_arrays_round_trip_in_any_memory_order(tmp_path):
    outcomes = fl.Outcomes(np.arange(12.0).reshape(3, 4).T, np.zeros(8, bool)[::2], np.eye(4)[::-1])
    save_tree(outcomes, tmp_path / "file")
    for name, array in vars(load_tree(tmp_path / "file")).items():
        np.testing.assert_array_equal(array, getattr(outcomes, name))


def test_corruption_at_any_offset_is_detected(lock_model, tmp_path):
    content, path = get_saved_bytes(lock_model, tmp_path), tmp_path / "corrupted.safetensors"
    header_size = int.from_bytes(content[:8], "little")
    offsets = [
        *np.linspace(0, header_size - 8, 150, dtype=int),
        *np.linspace(header_size + 8, len(content) - 1, 20, dtype=int),
    ]
    bit_flipped = [content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in offsets]
    for corrupted in (b"", b"hello", content[:-1], content[: header_size // 2], content + b"x", *bit_flipped):
        path.write_bytes(corrupted)
        with pytest.raises(ValueError, match=r"corrupted\.safetensors is damaged"):
            fl.load(path)


def test_newer_unrelated_and_missing_files_are_rejected(lock_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
        lock_model.save(tmp_path / "future")
    safetensors.numpy.save_file({"weights": np.ones(3)}, tmp_path / "foreign")
    for name, message in [
        ("future", "future has format version"),
        ("foreign", "not a flambe-rl file"),
        ("gone", "gone"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            fl.load(tmp_path / name)


def test_failed_save_leaves_the_old_file(lock_model, lake_model, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    original_bytes = get_saved_bytes(lake_model, tmp_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*bytes\.safetensors"):
        lock_model.save(tmp_path / "bytes.safetensors")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


def test_loading_and_planning_need_neither_an_env_nor_jax(lock_model, tmp_path):
    lock_model.save(tmp_path / "model")
    code = "import sys, flambe_rl as fl; fl.load(sys.argv[1]).plan()"
    code += "; print({'jax', 'flambe_rl.envs.lock'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"], text=True) == "set()\n"
