"""Writes nodes and utilities as NumPyro sites. Every expression broadcasts over leading axes of rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

from bndsl_compiler.ir.distributions import GIVEN, UNDECIDED, Link
from bndsl_compiler.ir.network import (
    Argument,
    Case,
    Condition,
    Distribution,
    Expression,
    Network,
    Ref,
    Term,
    Variable,
)
from bndsl_compiler.ir.parameters import Kind, Parameters
from bndsl_compiler.sampling.generator.deterministic import Determined
from bndsl_compiler.sampling.generator.formulas import Code, FormulaWriter, Shape, function_name
from bndsl_compiler.sampling.generator.plates import at_members, batch_shape, gathered
from bndsl_compiler.sampling.generator.text import Identifiers, array, bracketed, call, numbers, string

# The families whose arguments go to NumPyro as they are, each with the callable and the names of the arguments.
_PLAIN = {
    "Poisson": ("dist.Poisson", ""),
    "NegBinomial": ("dist.NegativeBinomial2", "mean=", "concentration="),
    "StudentT": ("dist.StudentT", "", "", ""),
    "Gamma": ("gamma_by_mean", "", ""),
    "GammaByRate": ("dist.Gamma", "", "rate="),
    "ExponentialByRate": ("dist.Exponential", "rate="),
    "Weibull": ("dist.Weibull", "concentration=", "scale="),
    "Beta": ("dist.Beta", "", ""),
    "BetaByMean": ("beta_by_mean", "", ""),
    "Uniform": ("Uniform", "", ""),
}

_LONGEST_WRITTEN_SUM = 12  # Python's compiler recurses over a chain of `+`


@dataclass(frozen=True)
class Latents:
    """What a module for NumPyro's own samplers needs to know in order to have no needless latent site."""

    determined: Mapping[str, Determined]
    read: frozenset[str]  # the variables that a node or a utility reads


@dataclass(frozen=True)
class SiteWriter:
    network: Network
    parameters: Parameters
    identifiers: Identifiers
    in_time: Callable[[Ref], str]  # the expression for a variable, at the reference's lag or step
    latents: Latents | None = None  # without them, each node is one sample site
    applies: str = ""  # among several cases, the condition under which the one being written is chosen
    levels: str = ""  # in the site of a group variable, the identifier of its `Levels`

    def whole(self, ref: Ref) -> str:
        variable, value = self.network.variables[ref.name], self.in_time(ref)
        if self.levels and not variable.is_plate:
            value = f"{self.levels}.by_level({value}, {string(ref.name)})"
        return at_members(value, ref, variable)

    def node(self, name: str) -> str:
        variable = self.network.variables[name]
        cases = sorted(self.network.nodes[name], key=lambda case: case.steps is None)
        conditioned = [self._condition(case) for case in cases if case.distribution.role is GIVEN]
        cases = [case for case in cases if case.distribution.role is not GIVEN] or cases[:1]
        one = self._first_case(cases, variable, conditioned)
        shape = batch_shape(variable.plates, f"({self.levels}.size,)" if self.levels else "shape")
        counted = [f"jnp.broadcast_to({_none_of(conditioned)}, {shape})"] if conditioned else []
        function, options = "draw", [f"counted={mask}" for mask in counted]
        if self.latents is None:
            function, options = "numpyro.sample", []
            one += "".join(f".mask({mask})" for mask in counted)
        elif (determined := self.latents.determined.get(name)) and has_one_class(self.network, name):
            function, options = "determine", [shape, *options]
            options += [] if determined is Determined.ALWAYS else ["always=False"]
        elif name not in self.latents.read:
            options.append("impute=predicting")
        target = self.identifiers.of(name)
        given = f"{self.levels}.observed(given, {string(name)})" if self.levels else f"given[{string(name)}]"
        site = call(f"{target} = {function}", string(name), one, *options, f"**{given}")
        if self.levels:
            site += f"\n{target} = {self.levels}.by_row({target}, {string(name)})"
        if any(case.distribution.role is UNDECIDED for case in cases):
            return f"# A decision with no policy: each option is as likely, unless `data` chooses.\n{site}"
        return site

    def total(self, terms: Sequence[Term], own: Shape = ()) -> str:
        """Return a mean, logits or a utility, whose own axes have the shape `own`."""
        parts = [
            call("summed", self._term(term, own), "shape", str(len(own)), *map(string, plates))
            if plates
            else self._term(term, own)
            for term, plates in gathered(terms, self.network)
        ]
        if not any(term.coefficient or term.parent is None or self._shape(term.parent) == own for term in terms):
            parts.append(f"jnp.zeros({own[0]})" if own else "0.0")
        if len(parts) > _LONGEST_WRITTEN_SUM:
            return bracketed("sum([", parts, "])")
        return parts[0] + "".join(f" - {part[1:]}" if part.startswith("-") else f" + {part}" for part in parts[1:])

    def _first_case(self, cases: Sequence[Case], variable: Variable, earlier: Sequence[str]) -> str:
        if len(cases) == 1:
            return replace(self, applies=_none_of(earlier))._censored(cases[0].distribution, variable)
        conditions, distributions = [self._condition(case) for case in cases], []
        for number, case in enumerate(cases):
            own = conditions[number] if number + 1 < len(cases) else ""
            applies = " & ".join(filter(None, [own, _none_of([*earlier, *conditions[:number]])]))
            distributions.append(replace(self, applies=applies)._censored(case.distribution, variable))
        pairs = (call("", *pair) for pair in zip([*conditions[:-1], "True"], distributions, strict=True))
        return call("first_case" if variable.discrete or _one_class(cases) else "Cases", *pairs)

    def _condition(self, case: Case) -> str:
        parts = [] if case.steps is None else [at_steps(case.steps)]
        return " & ".join([*parts, *map(self._holds, case.members + case.guard)]) or "jnp.array(True)"

    def _holds(self, condition: Condition) -> str:
        if self.network.variables[condition.ref.name].is_plate:
            return call("jnp.isin", self.whole(condition.ref), f"np.array({list(condition.states)})")
        states = self.network.variables[condition.ref.name].states or ()
        names = (string(states[state]) for state in condition.states)
        return call("is_state", self.whole(condition.ref), string(condition.ref.name), *names)

    def _censored(self, distribution: Distribution, variable: Variable) -> str:
        """Where conditions of both kinds hold, the first one counts."""
        sides: dict[str, list[str]] = {"above": [], "below": []}
        for one in distribution.censoring:
            own, other = ("below", "above") if one.below else ("above", "below")
            sides[own].append(" & ".join(filter(None, [self._holds(one.condition), _none_of(sides[other])])))
        flags = [f"{side}={' | '.join(conditions)}" for side, conditions in sides.items() if conditions]
        plain = self._distribution(distribution, variable)
        return call("Censored", plain, *flags) if flags else plain

    def _distribution(self, distribution: Distribution, variable: Variable) -> str:
        own, arguments = self._shape(Ref(variable.name)), distribution.arguments
        success = [] if distribution.success else ["success=0"]
        match distribution.family:
            case "" | "Given" if variable.discrete:
                return f"dist.Categorical(jnp.ones({variable.size}) / {variable.size})"
            case "Given":
                return f"dist.MultivariateNormal(0.0, scale_tril=jnp.eye({own[0]}))" if own else "dist.Normal(0.0, 1.0)"
            case "Cat":
                name = "logits=" if distribution.link is Link.SOFTMAX else ""
                return call("dist.Categorical", name + self._argument(arguments[0], (variable.size,)))
            case "Bernoulli":
                return call("bernoulli", self._probability(arguments[0]), *success)
            case "Binomial":
                return call("binomial", self._argument(arguments[0]), self._probability(arguments[1]))
            case "Ordinal":
                return call("ordinal", self._argument(arguments[0]), self._argument(arguments[1], (variable.size - 1,)))
            case "Within" if not distribution.range:
                return call("tally", self._argument(arguments[0]), str(variable.size))
            case "Within":
                assert distribution.range
                low, high, *included = astuple(distribution.range)
                ends = numbers(low), numbers(high), *map(str, included)
                return call("within", self._argument(arguments[0]), *ends, *success)
            case "N" | "Normal" | "LogNormal":
                mean, cov_sqrt = self._argument(arguments[0], own), self._cov_sqrt(arguments[1], own)
                if own:
                    return call("dist.MultivariateNormal", mean, f"scale_tril={cov_sqrt}")
                return call("dist.LogNormal" if distribution.family == "LogNormal" else "dist.Normal", mean, cov_sqrt)
            case "Exponential":
                return call("dist.Exponential", f"rate=1 / ({self._argument(arguments[0])})")
        function, *names = _PLAIN[distribution.family]
        return call(function, *(name + self._argument(one) for name, one in zip(names, arguments, strict=True)))

    def _probability(self, argument: Argument) -> str:
        """Return a probability, or where a link gives them the log odds, which keep their digits near 0 and 1."""
        if not _has_logits(argument):
            return self._argument(argument)
        predictor = self.total(argument.terms)
        return f"logits={predictor if argument.link is Link.LOGIT else call('probit_logits', predictor)}"

    def _argument(self, argument: Argument, own: Shape = ()) -> str:
        factors = [] if argument.scale == 1 else [numbers(argument.scale)]
        factors += [] if argument.factor is None else [self._factor(argument.factor).widened(len(own))]
        if argument.parameter:
            return " * ".join([*factors, self._parameter(argument.parameter, argument.indexes, own)])
        value = self.total(argument.terms, own)
        if argument.link not in (Link.IDENTITY, Link.SOFTMAX):
            value = call(function_name(argument.link.value), value)
        elif factors:
            value = f"({value})"
        return " * ".join([*factors, value])

    def _cov_sqrt(self, noise: Argument, own: Shape) -> str:
        """Return the standard deviation, or a vector's Cholesky factor. It is computed before indexing by the rows."""
        if not noise.parameter:
            std = f"jnp.sqrt({self._argument(noise)})"
            return f"{std}[..., None, None] * jnp.eye({own[0]})" if own else std
        factor = None if noise.factor is None else self._factor(noise.factor)
        parameter = self.network.parameters[noise.parameter]
        if factor and factor.own:
            cov_sqrt, factor = call("cholesky", factor.text), None
        elif parameter.kind is not Kind.STD:
            cov_sqrt = self._parameter(noise.parameter, noise.indexes, own * 2, "cholesky" if own else "jnp.sqrt")
        else:
            cov_sqrt = self._parameter(noise.parameter, noise.indexes, own, "abs" if parameter.formula else "")
            cov_sqrt = f"{cov_sqrt}[..., None] * jnp.eye({own[0]})" if own else cov_sqrt
        if noise.scale != 1:
            cov_sqrt += f" * jnp.sqrt({numbers(noise.scale)})"
        if factor:
            cov_sqrt += f" * jnp.sqrt({factor.text})" + ("[..., None, None]" if own else "")
        return cov_sqrt

    def _term(self, term: Term, own: Shape) -> str:
        factors = [] if abs(term.scale) == 1 else [numbers(abs(term.scale))]
        if term.factor is not None:
            factors.append(self._factor(term.factor).widened(len(own)))
        factors += self._product(term, own)
        return ("-" if term.scale < 0 else "") + (" * ".join(factors) or "1.0")

    def _product(self, term: Term, own: Shape) -> list[str]:
        """Return the factors of coefficient · parent."""
        theirs = self._shape(term.parent) if term.parent else ()
        weights = [self._parameter(term.coefficient, term.indexes, own + theirs)] if term.coefficient else []
        if term.parent is None:
            return weights or [f"jnp.ones({size})" for size in own]
        parent = self._value(term.parent)
        if not theirs:
            return [*weights, f"{parent}[..., None]" if own else parent]
        if not weights:
            return [parent if own else f"{parent}[..., 0]"]
        return [call("jnp.matvec" if own else "jnp.vecdot", weights[0], parent)]

    def _parameter(self, name: str, indexes: Sequence[Ref], own: Shape, function: str = "") -> str:
        parameter = self.network.parameters[name]
        shape = (*(self.network.variables[index.name].size for index in indexes), *own)
        if parameter.literal and parameter.formula is None:
            text = array(self.parameters[name].reshape(shape))
        else:
            text = self.identifiers.of(name) + ("" if shape == parameter.shape else f".reshape({shape})")
        text = f"{function}({text})" if function else text
        return f"{text}[{', '.join(map(self.whole, indexes))}]" if indexes else text

    def _factor(self, factor: Expression) -> Code:
        def whole(name: str) -> str:
            return self._parameter(name, (), self.network.parameters[name].shape)

        return FormulaWriter(self.network.parameters, whole, self._value, self.applies).factor(factor)

    def _value(self, ref: Ref) -> str:
        return self.whole(ref) + ("" if ref.component is None else f"[..., {ref.component}]")

    def _shape(self, ref: Ref) -> Shape:
        components = self.network.variables[ref.name].components
        return (len(components),) if components and ref.component is None else ()


def has_one_class(network: Network, name: str) -> bool:
    """Return whether the node's site is a single one of NumPyro's distributions."""
    cases = [case for case in network.nodes[name] if case.distribution.role is not GIVEN]
    return network.variables[name].discrete or _one_class(cases)


def at_steps(steps: range) -> str:
    return f"(t == {steps[0]})" if len(steps) == 1 else f"(t >= {steps[0]}) & (t <= {steps[-1]})"


def _has_logits(probability: Argument) -> bool:
    return probability.link in (Link.LOGIT, Link.PROBIT) and probability.scale == 1 and probability.factor is None


def _one_class(cases: Sequence[Case]) -> bool:
    """Return whether the cases' distributions are of one class in NumPyro, so that their arguments can be merged."""
    distributions = [case.distribution for case in cases]
    classes = {(one.family, one.family == "Binomial" and _has_logits(one.arguments[1])) for one in distributions}
    return len(classes) == 1 and not any(one.censoring for one in distributions)


def _none_of(conditions: Sequence[str]) -> str:
    return " & ".join(f"~({condition})" if "&" in condition else f"~{condition}" for condition in conditions)
