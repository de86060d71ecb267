"""Writing a model in the format that a path's extension names."""

from __future__ import annotations

import gzip
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from bndsl.core.files import PathLike, write_whole
from bndsl.core.state import ModelState
from bndsl.formats.catalogue import HEADING, MODULES, extension, foreign_format, is_compressed
from bndsl.formats.exporting import to_file_network
from bndsl.formats.file_network import Capabilities, FileNetwork
from bndsl_compiler.ir.parameters import Structure
from bndsl_compiler.ir.steps import TableOptions
from bndsl_grammar.diagnostics import error, listing


def require_model_format(path: PathLike) -> None:
    """Refuse a path that `Model.save` cannot write. A command calls this before it does any work."""
    if extension(path) not in (".bn", *MODULES) and Path(path).suffix.lower() not in (".svg", ".dot"):
        formats = listing([".bn", *MODULES], "or", most=len(MODULES) + 1)
        raise error(f"`{path}` names no model format: end its name with {formats}; or `.svg` or `.dot` for the graph")


def write_model(model: ModelState, path: PathLike) -> None:
    """Write the model. Refuse a format that would change the network, and warn of other losses, such as steps."""
    require_model_format(path)
    if module := foreign_format(path):
        if model.posterior:
            model.posterior.require_trust()
        exported = to_file_network(model.program.network, model.program.parameters, module.CAPABILITIES)
        exported.name = os.fspath(path)
        text, left_out = module.write(exported), list(_left_out(model, exported, module.CAPABILITIES))
    else:
        text, left_out = model.text_in(Path(path).parent), []
        if model.posterior and not model.posterior.data.step:
            left_out = ['the posterior: its table has no path. Save that too, and add `data "…"` above `infer`']
        elif model.revalued and model.network.grouped and model.table and not model.table_step:
            left_out = ['what the data says of each level: that table has no path. Save it too, and add `data "…"`']
    data = text.encode(errors="replace")
    with write_whole(path) as temporary:
        temporary.write_bytes(gzip.compress(data, mtime=0) if is_compressed(path) else data)
    if left_out:
        warnings.warn(f"`{path}` holds the network and its numbers, but not {'; '.join(left_out)}.", stacklevel=3)


def _left_out(model: ModelState, exported: FileNetwork, capabilities: Capabilities) -> Iterator[str]:
    network = model.program.network
    variables = [variable for variable in network.variables.values() if not variable.auxiliary]
    labels = ([variable.name for variable in variables], *(variable.states or () for variable in variables))
    if not capabilities.names and any(label != str(at) for group in labels for at, label in enumerate(group)):
        yield f"names: {capabilities.title} numbers the variables and their states from 0, in the order of the model"
    if reordered := [v.name for v in variables if v.states and v.states != exported.nodes[v.name].states]:
        yield f"the order of the states of {listing(reordered)}: a noisy-MAX node lists the caused state first"
    if model.posterior:
        yield "the posterior: the numbers are its means"
    if model.program.steps:
        yield "the steps"
    if model.notes:
        yield "the notes on its values"
    if model.program.reading != TableOptions():
        yield "how a table is read"
    if any(not comment.text.startswith(f" {HEADING}") for comment in model.tree.comments):
        yield "the comments"
    if hidden := [variable.name for variable in variables if variable.hidden]:
        yield f"that {listing(hidden)} had no column"
    constrained = [
        name
        for name, it in network.parameters.items()
        if not it.literal
        and (it.has_prior or it.regularizer or it.tied or it.structure != Structure.FULL or not it.free.all())
    ]
    if constrained:
        yield f"the priors and constraints on {listing(constrained)}"
