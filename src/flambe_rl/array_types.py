"""Array annotations with shapes, as in `Float[Array, "n K d"]`.

The axes are n rows, D observation width, K actions, d rank, S states, m outcomes and C columns of one backward pass.
"""

from jaxtyping import Bool, Float, Int, Num
from numpy import ndarray as Array

__all__ = ["Array", "Bool", "Float", "Int", "Num"]
