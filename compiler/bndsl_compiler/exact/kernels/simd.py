"""What numba compiles in place of the functions of `products.py`: the same sums, for several entries at once.

A *tile* is a few rows by a few columns of the result, which are summed in vector registers. The last tile of a row
overlaps the one before it, so that no size needs padding. No sum is reordered, and no multiplication is fused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from bndsl_compiler.exact.kernels import products

_WIDTHS = 8, 4, 2, 1  # the columns of a tile; the widest that fits is used
_HEIGHT = 4  # the rows of a tile
_OPTIONS = {"_nrt": False, "forceinline": True}

Value = Any  # of LLVM
_integer = cgutils.intp_t


@overload(products.multiply, _OPTIONS, strict=False)
def _multiply(left: Any, right: Any, out: Any, lower: Any) -> Callable[..., None]:
    return lambda left, right, out, lower: _matrix_tiles(left, right, out, lower)


@overload(products.multiply_vector, _OPTIONS, strict=False)
def _multiply_vector(vector: Any, matrix: Any, out: Any, rows: Any, columns: Any) -> Callable[..., None]:
    return lambda vector, matrix, out, rows, columns: _vector_tiles(vector, matrix, out, rows, columns)


@intrinsic
def _matrix_tiles(typing: Any, left: Any, right: Any, out: Any, lower: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> None:
        left, right, out = _arrays(context, builder, signature, arguments)
        inner, (rows, columns) = builder.extract_value(left.shape, 0), cgutils.unpack_tuple(builder, out.shape)
        with cgutils.for_range_slice(builder, _integer(0), rows, _integer(_HEIGHT)) as (first, _):
            last = builder.sub(rows, _integer(1))
            own = [_least(builder, builder.add(first, _integer(row)), last) for row in range(_HEIGHT)]
            stop = builder.select(arguments[3], builder.add(own[-1], _integer(1)), columns)
            lefts = [partial(_entry, builder, left, column=row) for row in own]
            outs = [_entry(builder, out, row, _integer(0)) for row in own]
            _tiles(builder, lefts, right, outs, inner, columns, stop)

    return types.void(left, right, out, types.boolean), generate


@intrinsic
def _vector_tiles(typing: Any, vector: Any, matrix: Any, out: Any, rows: Any, columns: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> None:
        (vector, matrix, out), (rows, columns) = _arrays(context, builder, signature, arguments), arguments[3:]
        _tiles(builder, [lambda k: builder.gep(vector.data, [k])], matrix, [out.data], rows, columns, columns)

    return types.void(vector, matrix, out, types.intp, types.intp), generate


def _tiles(
    builder: Any,
    lefts: Sequence[Callable[[Value], Value]],
    right: Any,
    outs: Sequence[Value],
    inner: Value,
    columns: Value,
    stop: Value,
    widths: Sequence[int] = _WIDTHS,
) -> None:
    """Emit outs[r][j] = Σ_k lefts[r](k) · right[k, j], for at least the columns j before `stop`."""
    lanes = ir.VectorType(ir.DoubleType(), widths[0])
    width, everywhere = _integer(lanes.count), ir.VectorType(cgutils.int32_t, lanes.count)(None)
    with builder.if_else(builder.icmp_signed(">=", columns, width)) as (fits, too_wide):
        with fits, cgutils.for_range_slice(builder, _integer(0), stop, width) as (start, _):
            start = _least(builder, start, builder.sub(columns, width))
            sums = [cgutils.alloca_once_value(builder, lanes(None)) for _ in outs]
            with cgutils.for_range(builder, inner) as loop:
                row = builder.bitcast(_entry(builder, right, loop.index, start), lanes.as_pointer())
                row = builder.load(row, align=8)
                for left, total in zip(lefts, sums, strict=True):
                    weight = builder.insert_element(lanes(None), builder.load(left(loop.index)), cgutils.int32_t(0))
                    product = builder.fmul(builder.shuffle_vector(weight, weight, everywhere), row)
                    builder.store(builder.fadd(builder.load(total), product), total)
            for out, total in zip(outs, sums, strict=True):
                builder.store(builder.load(total), builder.bitcast(builder.gep(out, [start]), lanes.as_pointer()), 8)
        with too_wide:
            if widths[1:]:
                _tiles(builder, lefts, right, outs, inner, columns, stop, widths[1:])


def _arrays(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> list[Any]:
    pairs = list(zip(signature.args[:3], arguments, strict=False))
    assert all(kind.layout == "C" and kind.dtype == types.float64 for kind, _ in pairs)
    return [context.make_array(kind)(context, builder, value) for kind, value in pairs]


def _entry(builder: Any, matrix: Any, row: Value, column: Value) -> Value:
    return builder.gep(matrix.data, [builder.add(builder.mul(row, builder.extract_value(matrix.shape, 1)), column)])


def _least(builder: Any, one: Value, other: Value) -> Value:
    return builder.select(builder.icmp_signed("<", one, other), one, other)
