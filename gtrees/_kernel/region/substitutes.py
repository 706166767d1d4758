"""Plain array code for the primitives that JAX would leave to a library, or lower in several ways.

The matrices may have leading batch axes. Each function takes a primitive's operands and parameters.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..graph import Unsupported

LARGEST_MATRIX = 64
LONGEST_SORT = 256
LONGEST_RUNNING_SUM = 4096


def _steps(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if count > LARGEST_MATRIX:
        raise Unsupported(f"it solves with a matrix of over {LARGEST_MATRIX} rows")
    return lax.fori_loop(np.int32(0), np.int32(count), step, state) if count else state


def _row(matrix: Array, k: Any) -> Array:
    return lax.dynamic_index_in_dim(matrix, k, matrix.ndim - 2, allow_negative_indices=False)


def _column(matrix: Array, k: Any) -> Array:
    return lax.dynamic_index_in_dim(matrix, k, matrix.ndim - 1, allow_negative_indices=False)


def _grid(matrix: Array) -> tuple[Array, Array]:
    """Returns the row and the column of each element."""
    if matrix.dtype.itemsize < 4:
        raise Unsupported("it solves in 16 bits")
    rows, columns = matrix.shape[-2:]
    return lax.iota(np.int32, rows)[:, None], lax.iota(np.int32, columns)[None]


def _cholesky(matrix: Array) -> Array:
    """Only the lower triangle counts. A matrix that is not positive definite gives only NaNs."""
    rows, columns = _grid(matrix)

    def step(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, is_definite = state
        pivot = _row(_column(rest, k), k)
        column = jnp.where(rows == k, jnp.sqrt(pivot), _column(rest, k) / jnp.sqrt(pivot))
        rest = jnp.where(columns > k, rest - column * column.mT, rest)
        return jnp.where(columns == k, column, rest), is_definite & ~(pivot <= 0)

    start = matrix, jnp.ones((*matrix.shape[:-2], 1, 1), bool)
    factor, is_definite = _steps(matrix.shape[-1], step, start)
    return jnp.where(is_definite, jnp.where(rows >= columns, factor, matrix), np.nan)


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, **options: Any
) -> Array:
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    (rows, _), size = _grid(b), a.shape[-1]

    def step(number: Any, x: Array) -> Array:
        k = number if lower else np.int32(size - 1) - number
        column = _column(a, k)
        row = _row(x, k) if options["unit_diagonal"] else _row(x, k) / _row(column, k)
        is_ahead = rows > k if lower else rows < k
        return jnp.where(rows == k, row, jnp.where(is_ahead, x - column * row, x))

    x = _steps(size, step, b)
    return x if left_side else x.mT


def _lu(matrix: Array) -> tuple[Array, Array, Array]:
    """Each step pivots on the first of the largest elements that are left in its column."""
    (rows, columns), steps = _grid(matrix), min(matrix.shape[-2:])

    def step(k: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rest, pivots, order = state
        sizes = jnp.where(rows >= k, abs(_column(rest, k)), -1)
        best = lax.argmax(sizes, sizes.ndim - 2, np.int32)[..., None]
        source = jnp.where(rows == k, best, jnp.where(rows == best, k, rows))
        swap = functools.partial(jnp.take_along_axis, indices=source, axis=-2, mode="clip")
        rest, order = swap(rest), swap(order)
        pivot = _row(_column(rest, k), k)
        factors = _column(rest, k) / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(columns == k, factors, rest - factors * _row(rest, k))
        rest = jnp.where((rows > k) & (columns >= k), below, rest)
        return rest, jnp.where(rows[:steps] == k, best, pivots), order

    order = jnp.broadcast_to(rows, (*matrix.shape[:-1], 1))
    factors, pivots, order = _steps(steps, step, (matrix, order[..., :steps, :], order))
    return factors, pivots[..., 0], order[..., 0]


def _running(combine: Callable[..., Array], x: Array, *, axis: int, reverse: bool) -> Array:
    """Each round combines an element with the one that lies twice as far back as before."""
    length, dtype = x.shape[axis], x.dtype
    if length > LONGEST_RUNNING_SUM:
        raise Unsupported(f"it has a cumulative sum of over {LONGEST_RUNNING_SUM:,} elements")
    x = x.astype(np.float32) if dtype in (jnp.bfloat16, jnp.float16) else x
    x = lax.rev(x, [axis]) if reverse else x
    for power in range(max(length - 1, 0).bit_length()):
        part = functools.partial(lax.slice_in_dim, x, axis=axis)
        later = combine(part(0, length - 2**power), part(2**power, length))
        x = lax.concatenate([part(0, 2**power), later], axis)
    return (lax.rev(x, [axis]) if reverse else x).astype(dtype)


def _lenient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets the function broadcast and promote, whatever the user has forbidden for their own."""

    def lenient(*operands: Array, **params: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*operands, **params)

    return lenient


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    lax.linalg.cholesky_p: _lenient(_cholesky),
    lax.linalg.lu_p: _lenient(_lu),
    lax.linalg.triangular_solve_p: _lenient(_triangular_solve),
    lax.cumsum_p: functools.partial(_running, lax.add),
    lax.cumprod_p: functools.partial(_running, lax.mul),
    lax.cummax_p: functools.partial(_running, lax.max),
    lax.cummin_p: functools.partial(_running, lax.min),
    lax.cumlogsumexp_p: functools.partial(_running, jnp.logaddexp),
}
