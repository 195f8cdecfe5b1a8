"""The file format is declared, and does not follow Python names."""

import json
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from chain_envs import Chain

import flambe_rl as fl
from flambe_rl.storage import container, schema
from flambe_rl.storage.container import load_tree, read_container, save_tree, write_container


@pytest.fixture
def isolate_schemas(monkeypatch):
    monkeypatch.setattr(schema, "BUILT_IN_SCHEMAS", {})


def test_tags_and_keys_match_snapshot():
    """A tag or key may be added to the snapshot. Changing or removing a released one needs a migration."""
    declared = {tag: " ".join(type_schema.keys.values()) for tag, type_schema in schema.BUILT_IN_SCHEMAS.items()}
    assert declared == json.loads((Path(__file__).parent / "data" / "schema.json").read_text())


@pytest.mark.usefixtures("isolate_schemas")
def test_renamed_class_and_field_read_and_write_the_same_bytes(tmp_path):
    old_type = schema.stored("Line", "slope")(make_dataclass("Line", [("slope", float, field(default=0.0))]))
    save_tree(old_type(2.5), tmp_path / "old")
    schema.BUILT_IN_SCHEMAS.clear()
    new_type = schema.stored("Line", "gain=slope")(make_dataclass("Ramp", [("gain", float, field(default=0.0))]))
    assert load_tree(tmp_path / "old") == new_type(2.5)
    save_tree(new_type(2.5), tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == (tmp_path / "old").read_bytes()


@pytest.mark.usefixtures("isolate_schemas")
def test_field_renamed_without_its_declaration_is_rejected_at_import():
    with pytest.raises(TypeError, match=r"gain.*slope"):
        schema.stored("Line", "slope")(make_dataclass("Line", ["gain"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda node: node["fields"].update(gain=1), "unknown field 'gain'"),
        (lambda node: node["fields"].pop("mu"), "no field 'mu'"),
        (lambda node: node.update(type="os.system"), "unknown type 'os.system'"),
    ],
)
def test_nodes_outside_the_schema_are_rejected(change, message, tmp_path):
    save_tree(fl.Outcomes(np.eye(2), np.zeros(2, bool), np.eye(2)), tmp_path / "file")
    nodes, arrays = read_container(tmp_path / "file")
    change(nodes[-1])
    write_container(nodes, arrays, tmp_path / "file")
    with pytest.raises(ValueError, match=f"file: .*{message}"):
        load_tree(tmp_path / "file")


class Weights(NamedTuple):
    by_action: dict


@dataclass(frozen=True, slots=True)
class Network(fl.Sampler):
    """Has the tag of a built-in type as its name."""

    weights: Weights

    def features(self, x):
        return np.stack([self.weights.by_action[action][x.argmax(1)] for action in range(3)], 1)

    def sample(self, x, action, rng):
        x_next = rng.multinomial(1, self.features(x)[np.arange(len(x)), action]).astype(x.dtype)
        return x_next, x_next[:, -1] == 1


class NetworkClass(fl.FunctionClass):
    def fit(self, data, context):
        counts = np.full((3, 6, 6), 1e-3)
        np.add.at(counts, (data.action, data.x.argmax(1), data.x_next.argmax(1)), 1)
        return Network(Weights(dict(enumerate(counts / counts.sum(-1, keepdims=True)))))


def test_user_types_round_trip_whatever_their_names(tmp_path):
    model = fl.explore(Chain, steps=1000, classes=NetworkClass(), out=tmp_path / "run")
    path = tmp_path / "run" / "model.safetensors"
    assert fl.load(path, like=[Network, Weights]).plan().value == model.plan().value
    with pytest.raises(ValueError, match="like=Network"):
        fl.load(path, like=Weights)


def test_user_type_with_built_in_name_loads_from_format_version_1(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 1)
        write_container([{"type": "Network", "fields": {"weights": 3}}], {}, tmp_path / "file")
    assert load_tree(tmp_path / "file", [Network]) == Network(3)


@pytest.mark.parametrize("value", [np.array(["text"]), np.array([None]), np.array([1j]), {1}, len, Network])
def test_values_that_would_not_load_are_rejected_when_saved(value, tmp_path):
    with pytest.raises(TypeError, match="cannot save"):
        save_tree(Weights(value), tmp_path / "file")
    assert not list(tmp_path.iterdir())
