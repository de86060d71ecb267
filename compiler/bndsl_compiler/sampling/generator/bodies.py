"""Writes the body of `model`: a plate of rows, and for a dynamic network a scan over the steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from bndsl_compiler.ir.network import Network, Ref, Role, Utility, Variable, case_refs, term_refs
from bndsl_compiler.ir.parameters import Parameters
from bndsl_compiler.ir.transforms.censoring import censoring_of, comparisons
from bndsl_compiler.sampling.generator.deterministic import Determined, determined_nodes, random_sources
from bndsl_compiler.sampling.generator.plates import batch_shape, in_plates
from bndsl_compiler.sampling.generator.sites import Latents, SiteWriter, at_steps, has_one_class
from bndsl_compiler.sampling.generator.text import Identifiers, bracketed, call, indented, numbers, string

_Site = tuple[tuple[str, ...], str]  # its plates, and its text


def latents_of(network: Network, parameters: Parameters) -> Latents:
    read = [parent for parents in network.parents.values() for parent in parents]
    read += [ref.name for ref in _utility_refs(network.utilities)]
    return Latents(determined_nodes(network, parameters), frozenset(read))


def model_body(
    network: Network, parameters: Parameters, identifiers: Identifiers, latents: Latents | None
) -> list[str]:
    sites = SiteWriter(network, parameters, identifiers, lambda ref: identifiers.of(ref.name), latents)
    inputs = [variable for variable in network.variables.values() if variable.role is Role.INPUT]
    lines = [f"{identifiers.of(v.name)} = {_input(network, v)}" for v in inputs if not v.dynamic]
    if latents:
        lines += ["predicting = numpyro.get_mask() is False  # as it is under `Predictive`"]
        lines += [*_limits(network), *_warnings(network, latents)]
    # A sampler that reads each site's distribution takes a row's levels as new, or gives their variables itself.
    grouped = [name for name in network.nodes if latents and network.variables[name].groups]
    lines += _group_sites(sites, grouped)
    variables = (network.variables[name] for name in network.nodes)
    static = [(v.plates, sites.node(v.name)) for v in variables if not (v.dynamic or (latents and v.groups))]
    if network.dynamic:
        lines += _in_plate(network, static)
        return [*lines, *([""] if lines else []), *_Scan(sites).lines()]
    utilities = [_utility_site(utility, sites.total(utility.terms)) for utility in network.utilities]
    return lines + _in_plate(network, static + utilities)


def _group_sites(sites: SiteWriter, names: Sequence[str]) -> Iterator[str]:
    """Write each group variable in a plate of levels. Its name then stands for its value in each row."""
    network, defined = sites.network, set()
    for groups, own in groupby(names, lambda name: network.variables[name].groups):
        label, levels = string(", ".join(groups)), sites.identifiers.of(", ".join(groups), "levels")
        if groups not in defined:
            defined.add(groups)
            columns = (f"labels.get({string(group)})" for group in groups)
            yield call(f"{levels} = Levels", "shape", f"levels.get({label})", *columns)
        writer = replace(sites, levels=levels)
        yield f"with numpyro.plate({label}, {levels}.size, dim=-1):"
        yield from indented(_by_plates(network, [(network.variables[name].plates, writer.node(name)) for name in own]))


def carried(network: Network) -> tuple[dict[str, int], list[tuple[str, int]]]:
    """Return the scan's carry, in order: each lagged variable with its longest lag, then the steps named by number."""
    refs = [ref for cases in network.nodes.values() for case in cases for ref in case_refs(case)]
    refs += _utility_refs(utility for utility in network.utilities if utility.dynamic)
    lags = {ref.name: ref.lag for ref in sorted(refs, key=lambda ref: ref.lag) if ref.lag}
    return lags, sorted({(ref.name, ref.step) for ref in refs if ref.step and ref.name in network.nodes})


def _input(network: Network, variable: Variable) -> str:
    """Return an input's value. One that only censors may be left out, and then it is in no state."""
    if variable.is_plate:
        return call("plate_index", string(variable.name), "shape")
    if variable.period and variable.dynamic:
        return f"t % {variable.period}"
    if variable.period and variable.origin:
        return str(variable.origin.index % variable.period)
    column = f"given[{string(variable.name)}]"
    if variable.compares:
        name, within = variable.compares
        value = f'given[{string(name)}].get("obs", jnp.nan)'
        test = f"{value} == {within.low!r}" if within.low == within.high else within.written(value)
        return f'{column}.get("obs", 1 * ({test}))'
    return f'{column}.get("obs", -1)' if _only_censors(network, variable.name) else f'{column}["obs"]'


def _limits(network: Network) -> Iterator[str]:
    """Read a value beyond its own limit of censoring as that limit."""
    for _, name, within in comparisons(network):
        if name in network.nodes:
            value, limit = f'given[{string(name)}]["obs"]', numbers(min(within.low, within.high, key=abs))
            yield f"if given[{string(name)}]:"
            yield from indented([f"{value} = {call('jnp.where', within.written(value), limit, value)}"])


def _warnings(network: Network, latents: Latents) -> Iterator[str]:
    """Warn of each way in which MCMC on these sites could miss the posterior."""

    def warning(conditions: list[str], *sentences: str) -> list[str]:
        warn = call("warnings.warn", "\n".join(map(string, sentences)), "stacklevel=2")
        return [f"if {' and '.join(['not predicting', *conditions])}:", *indented([warn])]

    for name in network.nodes:
        column, determined = f"given[{string(name)}]", latents.determined.get(name)
        if determined and not has_one_class(network, name):
            yield from warning([], f"{name!r} has a point mass beside a density, which NumPyro's MCMC gets wrong.")
        elif determined is Determined.ALWAYS or (determined and not network.variables[name].discrete):
            sources = [string(source) for source in random_sources(network, latents.determined, name)]
            if sources and not network.variables[name].hidden:
                yield from warning(
                    [column, call("not complete", "given", *sources)],
                    f"{name!r} is observed with no noise, which constrains latent variables.",
                    " MCMC must start where the constraint holds, and may not reach every region where it does.",
                )
        if name in latents.read and censoring_of(network, name):
            yield from warning([column], f"Where {name!r} is censored, its children read the bound, not the value.")


def _only_censors(network: Network, name: str) -> bool:
    cases = [case for cases in network.nodes.values() for case in cases]
    if not any(one.condition.ref.name == name for case in cases for one in case.distribution.censoring):
        return False
    uncensored = (replace(case, distribution=replace(case.distribution, censoring=())) for case in cases)
    refs = [*(ref for case in uncensored for ref in case_refs(case)), *_utility_refs(network.utilities)]
    return all(ref.name != name for ref in refs)


def _by_plates(network: Network, sites: Iterable[_Site]) -> list[str]:
    runs = groupby(sites, lambda site: site[0])
    return [line for plates, run in runs for line in in_plates(network, plates, [text for _, text in run])]


def _in_plate(network: Network, sites: Iterable[_Site]) -> list[str]:
    lines = _by_plates(network, sites)
    # The plate is a site too, named by its prefix and its depth.
    names = [*network.variables, *network.parameters, *network.groups, *(utility.name for utility in network.utilities)]
    prefix = "rows"
    while any(name.startswith(f"{prefix}_") for name in names):
        prefix += "_"
    return [f"with numpyro.plate_stack({string(prefix)}, shape):", *indented(lines)] if lines else []


def _utility_site(utility: Utility, value: str) -> _Site:
    whole = f"jnp.broadcast_to({value}, {batch_shape(utility.plates)})"
    return utility.plates, call("numpyro.deterministic", string(utility.name), whole)


def _utility_refs(utilities: Iterable[Utility]) -> list[Ref]:
    return [ref for utility in utilities for term in utility.terms for ref in term_refs(term)]


class _Scan:
    """Writes one `step` function for all steps. It carries the lagged values, and those of numbered steps."""

    def __init__(self, static: SiteWriter) -> None:
        self.network, self.identifier = static.network, static.identifiers.of
        self.in_step = replace(static, in_time=self._in_step)
        self.afterwards = replace(static, in_time=self._afterwards)
        self.variables = {name: variable for name, variable in self.network.variables.items() if variable.dynamic}
        self.lags, self.numbered = carried(self.network)

    def lines(self) -> list[str]:
        start = [self._zeros(self.variables[name], f"{lag}, ") for name, lag in self.lags.items()]
        start += [self._zeros(self.variables[name]) for name, _ in self.numbered]
        return [
            "def step(past, now):",
            *indented(self._step()),
            "",
            "# The zeros stand for steps before the first, which no case reads.",
            bracketed("start = [", start, "]"),
            "columns = defaultdict(dict, {name: given[name] for name in SERIES})",
            "_, series = scan(step, start, (jnp.arange(1, steps + 1), columns))",
            *self._utilities_afterwards(),
        ]

    def _step(self) -> list[str]:
        past = [self.identifier(name, "past") for name in self.lags]
        kept = [self.identifier(name, f"at_{step}") for name, step in self.numbered]
        lines = ["t, given = now", *([bracketed("[", past + kept, "] = past")] if past + kept else [])]
        for name, variable in self.variables.items():
            if variable.role is Role.INPUT:
                lines.append(f"{self.identifier(name)} = {_input(self.network, variable)}")
        sites = []
        for name in self.network.nodes:
            if name in self.variables:
                plates = self.variables[name].plates
                sites.append((plates, self.in_step.node(name)))
                sites += [
                    (plates, f"{held} = jnp.where(t == {step}, {self.identifier(name)}, {held})")
                    for held, (owner, step) in zip(kept, self.numbered, strict=True)
                    if owner == name
                ]
        carry = [f"remember({self.identifier(name)}, {self.identifier(name, 'past')})" for name in self.lags] + kept
        values = [f"{string(name)}: {self.identifier(name)}" for name in self.variables]
        result = call("return ", bracketed("[", carry, "]"), bracketed("{", values, "}"))
        return [*lines, *_in_plate(self.network, sites + self._utilities_in_step()), result]

    def _utilities_in_step(self) -> list[_Site]:
        """Write each utility where all that it reads exists. A step's own lines replace those for `[t]`."""
        dynamic = [utility for utility in self.network.utilities if utility.dynamic]
        lines = []
        for name in dict.fromkeys(utility.name for utility in dynamic):
            same = [utility for utility in dynamic if utility.name == name]
            parts = []
            for utility in same:
                conditions = [f"(t > {max((ref.lag for ref in _utility_refs([utility])), default=0)})"]
                if utility.steps is None:
                    conditions += [f"~({at_steps(other.steps)})" for other in same if other.steps is not None]
                else:
                    conditions.append(at_steps(utility.steps))
                parts.append(call("jnp.where", " & ".join(conditions), self.in_step.total(utility.terms), "0.0"))
            lines.append(_utility_site(same[0], " + ".join(parts)))
        return lines

    def _utilities_afterwards(self) -> list[str]:
        lines = []
        for utility in self.network.utilities:
            if not utility.dynamic:
                needed = max((ref.step or ref.lag + 1 for ref in _utility_refs([utility])), default=1)
                _, site = _utility_site(utility, self.afterwards.total(utility.terms))
                lines += [f"if steps >= {needed}:", *indented([site])]
        return lines

    def _in_step(self, ref: Ref) -> str:
        if ref.step and (period := self.network.variables[ref.name].period):
            return str(ref.step % period)
        if ref.step and ref.name not in self.network.nodes:
            return f'columns[{string(ref.name)}]["obs"][{ref.step - 1}]'
        if ref.step:
            return self.identifier(ref.name, f"at_{ref.step}")
        return f"{self.identifier(ref.name, 'past')}[{ref.lag - 1}]" if ref.lag else self.identifier(ref.name)

    def _afterwards(self, ref: Ref) -> str:
        if ref.name not in self.variables:
            return self.identifier(ref.name)
        return f"series[{string(ref.name)}][{ref.step - 1 if ref.step else -1 - ref.lag}]"

    def _zeros(self, variable: Variable, leading: str = "") -> str:
        own = f", {variable.size}" if variable.components else ""
        batch = batch_shape(variable.plates)
        shape = f"({leading}*{batch}{own})" if leading or own else batch
        return f"jnp.zeros({shape}, {'int' if variable.discrete else 'float'})"
