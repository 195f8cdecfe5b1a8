"""An Equinox module as the hidden part of an encoder: the user's own, or a small convolutional network."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from flambe_rl.array_types import Array, Float
from flambe_rl.numerics.arrays import choose_padded_size
from flambe_rl.storage.schema import TRANSIENT, stored

CONVOLUTION_CHANNELS = 16  # few enough to train on a CPU
MIN_IMAGE_SIDE = 8  # pixels; a smaller array has no local structure for the kernels to find
MAX_CALL_ROWS = 256  # the most observations in one compiled call; small batches are padded to 1 or 16


def get_image_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(height, width, channels) if observations of this shape are images, with channels last or absent."""
    shape = (*shape, 1) if len(shape) == 2 else shape
    return (
        (shape[0], shape[1], shape[2])
        if len(shape) == 3 and min(shape[:2]) >= MIN_IMAGE_SIDE and shape[2] <= 4
        else None
    )


def _move_channels_first(image: Any) -> Any:
    return image.reshape(*image.shape[:2], -1).transpose(2, 0, 1)


def _apply_global_max_pool(feature_maps: Any) -> Any:
    return feature_maps.max((1, 2))


def _build_convolutional_network(shape: tuple[int, ...]) -> Any:
    """Translation-invariant features of an image. The encoder's linear term supplies the position."""
    import equinox as eqx
    import jax

    image_shape = get_image_shape(shape)
    assert image_shape
    stride = max(min(image_shape[:2]) // 12, 1)
    convolution = eqx.nn.Conv2d(image_shape[2], CONVOLUTION_CHANNELS, 4 * stride + 1, stride, key=jax.random.key(0))
    return eqx.nn.Sequential(
        [
            eqx.nn.Lambda(_move_channels_first),
            convolution,
            eqx.nn.Lambda(_apply_global_max_pool),
            eqx.nn.Lambda(jax.nn.relu),
        ]
    )


def partition_module(module: Any) -> tuple[list[Array], Any]:
    """A module's trainable arrays, and its static structure. Compiled code is cached by that structure's identity."""
    import equinox as eqx
    import jax

    arrays, static = eqx.partition(eqx.nn.inference_mode(module), eqx.is_inexact_array)
    leaves, tree = jax.tree.flatten(arrays)
    return [np.asarray(leaf) for leaf in leaves], _ModuleStructure(tree, static)


@dataclass(frozen=True, eq=False)
class _ModuleStructure:
    tree: Any
    static: Any


@stored("Body", "leaves scale shape is_built_in=built_in")
@dataclass(frozen=True, eq=False)
class EquinoxModule:
    """Maps one centered observation, in its own shape and divided by `scale`, to a vector."""

    leaves: list[Array]
    scale: Float[Array, "D"]
    shape: tuple[int, ...]
    is_built_in: bool
    structure: Any = field(default=None, metadata=TRANSIENT)

    def bind_structure(self, modules: list[tuple[list[Array], Any]]) -> None:
        """Take the structure of a loaded module from the first of `modules` whose arrays have the same shapes."""
        for leaves, structure in modules:
            if [leaf.shape for leaf in leaves] == [leaf.shape for leaf in self.leaves]:
                return object.__setattr__(self, "structure", structure)
        shapes = [leaf.shape for leaf in self.leaves]
        raise ValueError(
            f"it holds your own encoder, with arrays of shapes {shapes}; pass one as load(path, like=encoder)"
        )

    def apply_traced(self, x: Any) -> Any:
        import equinox as eqx
        import jax

        module = eqx.combine(jax.tree.unflatten(self.structure.tree, self.leaves), self.structure.static)
        return jax.vmap(module)((x / self.scale).reshape(len(x), *self.shape)).reshape(len(x), -1)

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return self.apply_traced(x)
        if self.structure is None:  # the built-in module, after loading
            self.bind_structure([build_convolution(self.shape)])
        max_block_size = choose_padded_size(1, x.shape[1], MAX_CALL_ROWS)
        block_size = next((block_size for block_size in (1, 16) if len(x) <= block_size), max_block_size)
        blocks = np.resize(x, (max(-(-len(x) // block_size), 1), block_size, x.shape[1]))
        apply_module = partial(_compile_forward_pass(), self.leaves, self.scale, self.shape, self.structure)
        return np.concatenate(list(map(apply_module, blocks)))[: len(x)]


@cache
def build_convolution(shape: tuple[int, ...]) -> tuple[list[Array], Any]:
    return partition_module(_build_convolutional_network(shape))


@cache
def _compile_forward_pass() -> Any:
    import jax

    def apply_module(leaves: list[Array], scale: Array, shape: tuple[int, ...], structure: Any, x: Array) -> Any:
        return EquinoxModule(leaves, scale, shape, False, structure).apply_traced(x)

    # Acting stays on the CPU, as in workers, so that their number does not change the result.
    return jax.default_device(jax.devices("cpu")[0])(jax.jit(apply_module, static_argnums=(2, 3)))
