"""Generates a Python module for a network, which needs only NumPyro. The samplers run the same distributions."""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from functools import cache
from importlib.resources import files

import numpy as np

from bndsl_compiler.ir.expressions import with_sources
from bndsl_compiler.ir.network import Network, case_parameters, expression_parameters
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.parts import as_written
from bndsl_compiler.ir.priors import hyperparameters, on_deviations, shape_priors, top_down, without_priors
from bndsl_compiler.sampling.generator.bodies import latents_of, model_body
from bndsl_compiler.sampling.generator.deterministic import Determined
from bndsl_compiler.sampling.generator.formulas import FormulaWriter
from bndsl_compiler.sampling.generator.plates import has_vector_form, plate_constants
from bndsl_compiler.sampling.generator.priors import prior_lines
from bndsl_compiler.sampling.generator.text import Identifiers, array, call, indented, mapping, numbers, string, strings

_HEAD = '''"""A NumPyro model, written by bndsl.

    numpyro.enable_x64()
    draws = numpyro.infer.Predictive(model, num_samples=1000)(jax.random.key(0), data=inputs)

To infer the parameters that have no value in PARAMETERS:

    learned = {}  # where bndsl's `learn` iterates, or under `regularize`, put its `fit.model.parameters` here
    start = numpyro.infer.init_to_value(values=learned)
    kernel = numpyro.infer.NUTS(model, init_strategy=start, regularize_mass_matrix=False)  # to adapt to any units
    kernel = numpyro.infer.DiscreteHMCGibbs(kernel)  # only if a discrete variable is latent
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=500)
    mcmc.run(jax.random.key(0), data=columns, learned=learned)

`inputs` and `columns` map names to arrays. A discrete value is the number of its state in STATES, counted from 0.
A variable is latent if it has no column, or if it has missing values and something reads it. One that `:=` defines is
not latent: it is computed from its parents, and where it is observed it constrains them. No count can be latent.

Where the model writes no prior, probabilities, coefficients and positive numbers are flat, and a variance v has a
density in proportion to 1/v. A variance in `learned` has a prior that is worth one row at that value instead. Student's
df and a negative binomial's shape are InvGamma(1/2, 1/2). These are bndsl's defaults, except that `infer` gives
the variance of a group variable, or one that is learned as 0, a half Student's t that is scaled by the data.

Flat coefficients and 1/v are improper. Their draws without data are arbitrary, and so is the posterior of an entry
that the data does not determine: give such an entry a value or a prior. A mixture must start from `learned`, as it
does in bndsl, or it may lose a component for good.
"""

import warnings
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy import special'''

_STATIC = '''def model(data=None, parameters=None, rows=None, learned=None):
    """`data` maps names to columns of shape (rows,), or (rows, components); it must hold the inputs.

    A missing value is NaN, or -1 for a state. `parameters` replaces values in PARAMETERS.
    """
    data = data or {}'''

_DYNAMIC = '''def model(data=None, parameters=None, rows=None, steps=None, learned=None):
    """`data` maps names to columns of shape (steps,), or (steps, components); it must hold the inputs.

    Several sequences, of one length, take an axis of rows after that of the steps.
    A missing value is NaN, or -1 for a state. `parameters` replaces values in PARAMETERS.
    """
    data = data or {}'''

_STEPS = "steps = steps or next((len(data[name]) for name in SERIES if name in data), STEPS)"

_PLATED = """
    A variable in PLATED has a column for each member, such as "Pump[1]", or one array under its own name, with an
    axis for each of its plates before that of the rows. Its site has the axes of PLATES, in order, and then the rows.
"""

_GROUPED = """
    A group's column holds each row's label, and without it each row has a new level. A group variable's site has a
    value for each level, in sorted order. To predict other rows from the draws, pass each group's sorted labels from
    the fit as `levels`; they must include those of these rows.
"""

_DEFAULT_STEPS = 10

_RESERVED = """STATES COMPONENTS SERIES NODES STEPS PARAMETERS Any warnings defaultdict jax jnp np numpyro dist scan
special model parameter_values with_derived data parameters learned rows steps values given shape step past now t start
columns series predicting PLATES PLATED labels levels"""


def numpyro_source(network: Network, parameters: Parameters, *, sample_all: bool = False) -> str:
    """Return a module whose `model` has a site for each node and each utility, under its name in the network.

    Utilities, and nodes that their parents determine, are deterministic sites. With `sample_all`, every node is one
    sample site, for a caller that reads its distribution and chooses its value.
    """
    if network.template and not sample_all and has_vector_form(network):
        network, parameters = as_written(network, parameters)
    plated = any(variable.is_plate for variable in network.variables.values())
    groups = () if sample_all else network.groups
    latents = None if sample_all else latents_of(network, parameters)
    determined = latents.determined if latents else {}
    random = [name for name in network.nodes if determined.get(name) is not Determined.ALWAYS]
    identifiers = Identifiers([*_RESERVED.split(), *_helpers()])
    named = [name for name, p in network.parameters.items() if not p.literal and p.formula is None]
    derived = _derived(network)
    body = [
        *_reading(network.dynamic, plated, groups),
        "values = parameter_values(parameters, learned, given)",
        *(["values = with_derived(values)"] if derived else []),
        *(f"{identifiers.of(name)} = values[{string(name)}]" for name in (*named, *derived)),
        "",
        *model_body(network, parameters, identifiers, latents),
    ]
    model = "\n".join(
        [
            "@numpyro.validation_enabled(False)  # a variance may be 0",
            _opening(network.dynamic, plated, bool(groups)),
            *indented(body),
        ]
    )
    functions = [model, _parameter_values(network, parameters, named)]
    functions += [_with_derived(network, parameters, derived)] if derived else []
    called = _called_helpers("\n".join(functions))
    functions += [text for name, text in _helpers().items() if name in called]
    head = _HEAD + ("\nfrom numpyro.contrib.control_flow import scan" if network.dynamic else "")
    if not any(network.variables[name].discrete for name in random):
        head = re.sub(r".*DiscreteHMCGibbs.*\n", "", head)
    return "\n\n\n".join([f"{head}\n\n{_constants(network, parameters, named, random)}", *functions]) + "\n"


def _opening(dynamic: bool, plated: bool, grouped: bool) -> str:
    text = (_DYNAMIC if dynamic else _STATIC).replace(
        '\n    """\n', f'\n{_PLATED * plated}{_GROUPED * grouped}    """\n'
    )
    return text.replace("learned=None", "learned=None, levels=None") if grouped else text


def _reading(dynamic: bool, plated: bool, groups: tuple[str, ...]) -> list[str]:
    """Return the lines that set `given` and `shape`."""
    if not (plated or groups):
        return [*[_STEPS] * dynamic, "given, shape = observations(data), row_shape(data, rows)"]
    lines = [
        "data, shape = members_together(data, rows)" if plated else "data, shape = dict(data), row_shape(data, rows)"
    ]
    if groups:
        lines += [f"labels = {{name: data[name] for name in {strings(groups)} if name in data}}"]
        lines += ["data = {name: column for name, column in data.items() if name in STATES or name not in labels}"]
        lines += ["levels = levels or {}"]
        lines[0] = lines[0].replace("rows)", "rows or 1)")
    return [*lines, *[_STEPS] * dynamic, "given = observations(data)"]


def _derived(network: Network) -> list[str]:
    """Return the derived parameters that have a name, or that something reads."""
    wanted = [name for name, parameter in network.parameters.items() if not parameter.literal]
    wanted += [name for cases in network.nodes.values() for case in cases for name in case_parameters(case)]
    for term in (term for utility in network.utilities for term in utility.terms):
        wanted += [term.coefficient or "", *expression_parameters(term.factor)]
    needed = with_sources(network.parameters, wanted)
    return [name for name, p in network.parameters.items() if p.formula is not None and name in needed]


def _constants(network: Network, parameters: Parameters, named: list[str], random: list[str]) -> str:
    variables = network.variables.values()
    known = [name for name in named if not np.isnan(parameters[name]).any()]
    nodes = (name for name in random if not network.variables[name].auxiliary)
    lines = [
        f"STATES = {mapping((v.name, strings(v.states or ())) for v in variables if v.discrete and not v.is_plate)}",
        *plate_constants(network),
        f"COMPONENTS = {mapping((v.name, strings(v.components)) for v in variables if v.components)}",
        f"SERIES = {strings(v.name for v in variables if v.dynamic)}  # the variables with a value at each step",
        f"NODES = {strings(nodes)}  # the variables that have a distribution",
        *([f"STEPS = {network.horizon or _DEFAULT_STEPS}"] if network.dynamic else []),
        f"PARAMETERS = {mapping((name, numbers(parameters[name])) for name in known)}",
    ]
    return "\n".join(lines)


def _parameter_values(network: Network, parameters: Parameters, named: list[str]) -> str:
    lines = [
        '"""A parameter with no value is drawn from its prior: the default one, where the model gives none."""',
        "values, learned = PARAMETERS | dict(parameters or {}), learned or {}",
    ]
    sites = {*network.variables, *network.parameters, *(utility.name for utility in network.utilities)}

    def new_site(name: str) -> str:
        return new_site(f"{name}_") if name in sites else name

    defaults = shape_priors(network)
    declared, written = dict(network.parameters), set[str]()
    for name, parameter in network.parameters.items():  # a part of a network has all its values, and needs no priors
        if not declared.keys() >= set(hyperparameters(parameter)):
            declared[name] = parameter.without_prior()
    in_likelihood = without_priors(replace(network, parameters=declared))

    def value(name: str) -> str:
        is_number = declared[name].literal and declared[name].formula is None
        return array(parameters[name]) if is_number else f"jnp.asarray(values[{string(name)}], float)"

    for parameter in (declared[name] for name in top_down(declared, named)):
        name, needed = parameter.name, with_sources(declared, hyperparameters(parameter)) - written
        for own in (p for p in declared.values() if p.name in needed and p.formula is not None) if needed else ():
            writer = FormulaWriter(declared, value, indexes=own.shape[: len(own.indexes)])
            lines.append(f"values[{string(own.name)}] = {call('jnp.asarray', writer.formula(own))}")
        written |= needed
        if not parameter.has_prior and parameter.kind.is_variance and not in_likelihood[name].any_free:
            parameter = replace(parameter, general_prior=on_deviations(parameter, None) if parameter.any_free else None)
        if np.isnan(parameters[name]).any() or parameter.has_prior:
            lines += prior_lines(
                replace(parameter, prior=parameter.prior or defaults.get(name)), parameters[name], new_site
            )
    lines.append("return {name: jnp.asarray(value, float) for name, value in values.items()}")
    return "\n".join(["def parameter_values(parameters=None, learned=None, given=()):", *indented(lines)])


def _with_derived(network: Network, parameters: Parameters, derived: list[str]) -> str:
    def value(name: str) -> str:
        written = network.parameters[name].literal and name not in derived
        return array(parameters[name]) if written else f"values[{string(name)}]"

    lines = ['"""Add the parameters that are functions of the others."""', "values = dict(values)"]
    for name in derived:
        parameter = network.parameters[name]
        writer = FormulaWriter(network.parameters, value, indexes=parameter.shape[: len(parameter.indexes)])
        formula = call("jnp.asarray", writer.formula(parameter))
        site = formula if parameter.literal else call("numpyro.deterministic", string(name), formula)
        lines.append(f"{value(name)} = {site}")
    return "\n".join(["def with_derived(values):", *indented([*lines, "return values"])])


def _called_helpers(text: str) -> set[str]:
    """Return the helpers that the text calls, and those that they call in turn."""
    called: set[str] = set()
    while more := set(re.findall(r"(?<![\w.])(\w+)\(", text)) & _helpers().keys() - called:
        called, text = called | more, "\n".join(_helpers()[name] for name in more)
    return called


@cache
def _helpers() -> dict[str, str]:
    """Return the source of each helper function, without importing JAX."""
    text = files("bndsl_compiler.sampling.generator").joinpath("helpers.py").read_text(encoding="utf-8")
    lines = text.split("\n")
    functions = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return {function.name: "\n".join(lines[function.lineno - 1 : function.end_lineno]) for function in functions}
