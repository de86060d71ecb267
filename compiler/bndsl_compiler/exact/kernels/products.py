"""The matrix products of the kernels. `simd.py` compiles them to vector instructions that give the same bits.

BLAS takes longer to start than these take to finish on the small matrices of a time step.
"""

from __future__ import annotations

from bndsl_compiler.ir.parameters import Floats


def multiply(left: Floats, right: Floats, out: Floats, lower: bool) -> None:
    """Set `out` to the upper left corner of leftᵀ · right, or at least to the `lower` triangle of that."""
    inner = range(len(left))
    for i, row in enumerate(out):
        for j in range(i + 1 if lower else len(row)):
            total = 0.0
            for k in inner:
                total += left[k][i] * right[k][j]
            row[j] = total


def multiply_vector(vector: Floats, matrix: Floats, out: Floats, rows: int, columns: int) -> None:
    """Set out[:columns] to vector[:rows] · matrix[:rows, :columns]."""
    inner = range(rows)
    for j in range(columns):
        total = 0.0
        for k in inner:
            total += vector[k] * matrix[k][j]
        out[j] = total


def multiply_stored(vector: Floats, matrices: Floats, start: int, out: Floats, rows: int, columns: int) -> None:
    """As `multiply_vector`, for the matrix that lies row by row from `start` in a flat array of `matrices`."""
    inner = range(rows)
    for j in range(columns):
        total, entry = 0.0, start + j
        for k in inner:
            total += vector[k] * matrices[entry]
            entry += columns
        out[j] = total


def add_outer(left: Floats, matrices: Floats, start: int, right: Floats, rows: int, columns: int) -> None:
    """Add the outer product of left[:rows] and right[:columns] to a matrix that is stored as in `multiply_stored`."""
    inner = range(columns)
    for i in range(rows):
        for j in inner:
            matrices[start + j] += left[i] * right[j]
        start += columns


def local_vector(size: tuple[int, ...], room: Floats) -> Floats:
    """Return scratch space: the `room`, or if compiled for a `size` that is not empty, a register for each entry."""
    return room
