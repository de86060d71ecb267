"""The linear system of a block of a static network, on some rows."""

from __future__ import annotations

import numpy as np

from bndsl_compiler.exact.gaussian.systems import System, equation_of, system_of
from bndsl_compiler.exact.node_scope import States
from bndsl_compiler.exact.reading import Reader
from bndsl_compiler.exact.static.blocks import Block
from bndsl_compiler.ir.network import Ref
from bndsl_compiler.ir.parameters import Flags, Floats, Ints, Parameters
from bndsl_compiler.ir.rows import MISSING_STATE, Rows


def block_states(block: Block, rows: Rows) -> dict[Ref, Ints]:
    """Return the states of the block's discrete parents, to broadcast against (combinations, rows)."""
    return block.states | {Ref(name): _compact(rows.columns[name])[None] for name in block.fixed}


def block_system(block: Block, parameters: Parameters, reader: Reader) -> System:
    rows, states = reader.rows, block_states(block, reader.rows)
    cells = [_cells(member.family.variable.name, member.family.variable.size, rows) for member in block.members]
    needed = possible(states, rows) if block.has_factors else True
    equations = [equation_of(member, parameters, states, reader, needed) for member in block.members]
    values = cells[0] if len(cells) == 1 else np.concatenate(cells)
    return system_of(equations, values, [rows.columns[name] for name in block.fixed], block.combinations)


def possible(states: States, rows: Rows) -> Flags:
    """Return where in a batch the states do not contradict the observed ones."""
    allowed = np.ones(1, dtype=bool)
    for ref, numbers in states.items():
        if (cells := rows.columns.get(ref.name)) is not None:
            allowed = allowed & ((cells == numbers) | (cells == MISSING_STATE))
    return allowed


def _cells(name: str, size: int, rows: Rows) -> Floats:
    return rows.columns[name] if name in rows.columns else np.full((size, rows.count), np.nan)


def _compact(cells: Ints) -> Ints:
    return cells[:1] if len(cells) == 1 or (cells == cells[0]).all() else cells
