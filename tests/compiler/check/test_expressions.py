"""Families, links, derived names and expressions: what each line means, and the faults that are refused."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bndsl_compiler.check.program import Schema, check
from bndsl_compiler.check.python_parameters import changed_values
from bndsl_compiler.check.python_values import evidence_from_values, target_specs_from_names
from bndsl_compiler.check.questions import assemble
from bndsl_compiler.check.rewriting import fitted_source
from bndsl_compiler.ir.distributions import FAMILIES, Support
from bndsl_compiler.ir.expressions import evaluate, with_derived
from bndsl_compiler.ir.parameters import Kind
from bndsl_compiler.ir.questions import Within
from bndsl_compiler.ir.ranges import Range
from bndsl_grammar.diagnostics import Error
from bndsl_grammar.formatting import format_source
from bndsl_grammar.parser import parse
from bndsl_grammar.spans import Source
from tests.compiler.check.reading import COIN, PAIR, checked, diagnostics, tree

X, x, G = np.array([0.7, -1.3]), 0.4, 1  # the row in which `argument` evaluates `Y`
A, m, c = np.array([[0.5, 0.2], [-0.1, 0.3]]), np.array([1.0, 2.0]), np.array([0.3, 0.8])
ROW = "input x; input G : {a, b}; X : real[2]; X ~ N(0, 1); "
VALUES = {"A": A.tolist(), "m": m.tolist(), "c": c.tolist(), "k": 0.6, "q": 2.0, "S": [[2, 1], [1, 3]]}
INVERSE_LINKS = {"": lambda eta: eta, "exp": np.exp, "logistic": lambda eta: 1 / (1 + np.exp(-eta))}


def argument(lines, number):
    """Evaluate an argument of `Y` from the IR, by the definitions in `network.py`."""
    used = "".join(f"; {name} = {value}" for name, value in VALUES.items() if re.search(rf"\b{name}\b", lines))
    program = checked(ROW + lines + used)
    network, values = program.network, program.parameters
    case = next(case for case in network.nodes["Y"] if all(G in condition.states for condition in case.guard))
    size = network.variables["Y"].size

    def multiplier(part):
        return part.scale * (
            1 if part.factor is None else evaluate(part.factor, values, lambda _: np.array([x]))[..., 0]
        )

    def term(part):
        whole = np.ones(1) if not part.parent else np.array([x]) if part.parent.name == "x" else X
        parent = whole if not part.parent or part.parent.component is None else whole[[part.parent.component]]
        if not part.coefficient:
            return multiplier(part) * parent
        return multiplier(part) * values[part.coefficient][(G,) * len(part.indexes)].reshape(size, -1) @ parent

    found = case.distribution.arguments[number]
    if found.terms:
        return multiplier(found) * INVERSE_LINKS[found.link.value](sum(map(term, found.terms)))
    value = values[found.parameter][(G,) * len(found.indexes)]
    return np.dot(multiplier(found), value ** (2 if network.parameters[found.parameter].kind is Kind.STD else 1))


@pytest.mark.parametrize(
    ("lines", "number", "expected"),
    [
        ("Y : real[2]; Y ~ N(m + A·(X - m), 1)", 0, m + A @ (X - m)),
        ("Y : real[2]; Y ~ N(k·A·A·X + q·m, 1)", 0, 0.6 * A @ A @ X + 2 * m),
        ("Y : real[2]; Y ~ N(exp(-k)·X + exp(m), 1)", 0, np.exp(-0.6) * X + np.exp(m)),
        ("Y : real[2]; Y ~ N([[1, x], [k, q·x^2]]·X, 1)", 0, np.array([[1, x], [0.6, 2 * x**2]]) @ X),
        ("Y : real[2]; Y ~ N([k + q·X.2, X.1], 1)", 0, [0.6 + 2 * X[1], X[0]]),
        ("Y : real[2]; Y ~ N(B·X, 1); B := A·A - k", 0, (A @ A - 0.6 * np.eye(2)) @ X),
        ("Y ~ N(c·(X - m), 1)", 0, c @ (X - m)),
        ("Y ~ N(m[G]·x/(c[G] + x), 1)", 0, m[G] * x / (c[G] + x)),
        ("Y ~ N(exp(-k·x)·X.1 + [0, q][G] + {a: 1, b: x}[G], 1)", 0, np.exp(-0.6 * x) * X[0] + 2 + x),
        ("Y ~ N(k·sin(2·pi·x) + cos(π), 1)", 0, 0.6 * np.sin(2 * np.pi * x) - 1),
        ("Y ~ N(q·exp(k·X.1), 1)", 0, 2 * np.exp(0.6 * X[0])),
        ("Y ~ N(0, k + x^2)", 1, 0.6 + x**2),
        ("Y ~ N(0, sd = 3·k·(1 + q·x))", 1, (1.8 * (1 + 2 * x)) ** 2),
        ("Y ~ N(0, sd = 3·x·exp(k·X.1))", 1, (3 * x * np.exp(0.6 * X[0])) ** 2),
        ("Y ~ N(0, k^2·exp(c[G] + q·x))", 1, 0.36 * np.exp(c[G] + 2 * x)),
        ("Y : real[2]; Y ~ N(0, 3·q·[[x^3, x], [x, 9]])", 1, 6 * np.array([[x**3, x], [x, 9]])),
        ("Y : real[2]; Y ~ N(0, S·x + x^2)", 1, np.array([[2, 1], [1, 3]]) * x + x**2 * np.eye(2)),
        ("Y : real[2]; Y ~ N(0, diag([k, q^2]))", 1, np.diag([0.6, 4])),
        ("Y ~ Bernoulli(1 - exp(-k·x))", 0, 1 - np.exp(-0.6 * x)),
        ("Y ~ Bernoulli(0.5·c[G])", 0, 0.5 * c[G]),
        ("Y ~ Binomial(5, k·sigmoid(q·X.1))", 1, 0.6 / (1 + np.exp(-2 * X[0]))),
        ("Y : 1..3; Y ~ Cat([k^2, 2·k·(1 - k), (1 - k)^2])", 0, [0.36, 0.48, 0.16]),
        ("Y ~ Poisson(x·r[G]); r[G] := exp(c[G] - c[a])", 0, x * np.exp(c[G] - c[0])),
        ("Y ~ Poisson(x·exp(k)/exp(q·X.2))", 0, x * np.exp(0.6 - 2 * X[1])),
        ("Y ~ Gamma(rate = k/q, shape = k)", 1, 0.3),
        ("Y := X.1 - k·X.2 + x", 0, X[0] - 0.6 * X[1] + x),
    ],
)
def test_an_argument_has_the_value_that_its_arithmetic_has(lines, number, expected):
    assert_allclose(np.squeeze(argument(lines, number)), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "families"),
    [
        ("Y ~ Gamma(shape = k, rate = r)", ["GammaByRate"]),
        ("Y ~ Exponential(mean = 2)", ["Exponential"]),
        ("input n; Y ~ Binomial(n = n, p = 0.3)", ["Binomial"]),
        ("input x; Y ~ N(exp(a + b·x), exp(c + d·x))", ["N"]),
        ("X ~ N(0, 1); Y ~ N(0, exp(c + d·X))", ["Normal"]),
        (COIN + "Y ~ N(0, 1) censored below if Q = a censored if Q = b", ["Normal"]),
        (COIN + "Y | Q = a ~ N(m, sd = s); Y | Q = b ~ StudentT(3, m, scale = s)", ["Normal", "StudentT"]),
        ("P ~ Beta(2, 3); K ~ Poisson(9); Y ~ Binomial(K, P)", ["Binomial"]),
        ("X ~ N(0, 1); Y := 1 < X <= 2", ["Within"]),
        ("X ~ N(0, 1); Y := X > 2 or X < -2", ["Cat"]),
        ("X ~ N(0, 1); High := X > 2; Y := High", ["Cat"]),
        ("input Y[1..2]; Y[t] ~ Poisson(exp(a + b·Y[t-2]))", ["Given", "Poisson"]),
        ("Y[1] ~ stationary; Y[t] ~ N(a·Y[t-1], v)", ["N", "N"]),
    ],
)
def test_the_families_of_the_cases(text, families):
    assert [case.distribution.family for case in checked(text).network.nodes["Y"]] == families


def test_the_support_is_the_union_of_those_of_the_cases():
    program = checked(COIN + "Y | Q = a ~ Beta(1, 2); Y | Q = b ~ Exponential(rate = 1)")
    assert program.network.variables["Y"].support is Support.NON_NEGATIVE


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("input se; Y ~ N(0, p + se^2)", Kind.VARIANCE),
        ("input se; Y ~ N(0, sd = sqrt(p^2 + se^2))", Kind.STD),
        ("input x; Y ~ N(0, exp(p·x))", Kind.COEFFICIENT),
        ("Y ~ N(0, 1/(1 - p^2))", Kind.COEFFICIENT),
        ("Y ~ Bernoulli(r); r := 1 - exp(-p·8760)", Kind.POSITIVE),
        ("Y ~ Bernoulli(1 - p)", Kind.PROBABILITY),
        ("Y ~ Bernoulli(0.1·p)", Kind.POSITIVE),
        ("Y ~ N(0, 1 + p); Z ~ N(p, 1)", Kind.COEFFICIENT),
        ("Y ~ N(0, 1 + p); prior p ~ N(0, 1)", Kind.COEFFICIENT),
    ],
)
def test_a_parameter_within_an_expression_takes_its_kind_from_its_place(text, kind):
    assert checked(text).network.parameters["p"].kind is kind


@pytest.mark.parametrize(
    ("line", "anchored"),
    [
        ("Y : 1..3; Y ~ Ordinal(b[G] + c[G]·x, cuts)", {"b"}),
        ("Y : 1..3; Y ~ Ordinal(b[G], [0, 1])", set()),
        ("Y ~ Weibull(shape = exp(a[G]), scale = exp(b[G]))", set()),
        ("Y ~ N(exp(a + b[G] + c·x), v)", {"b"}),
        ("Y ~ N(a + b[G], v); d := b[b] - b[a]", {"b"}),
        ("Y ~ N(a + b[G], exp(b[G]·x))", set()),
    ],
)
def test_reference_levels(line, anchored):
    parameters = checked("input x; input G : {a, b}; " + line).network.parameters
    assert {name for name, parameter in parameters.items() if parameter.anchored is not None} == anchored


def test_an_input_that_is_an_index_or_is_tested_takes_its_states_from_the_data():
    text = "input G, C, x; Y ~ N(b[G]·x, v) censored if C"
    assert checked(text).undeclared == ("G", "C")
    assert not checked(text, Schema({"G": ("a", "b"), "C": ("0", "1")})).undeclared
    assert checked(text + "; b = {v: 1, u: 2}").network.variables["G"].states == ("u", "v")


def test_a_derived_parameter_follows_what_it_reads_and_only_reported_sources_are_fixed():
    program = checked("z := y/unit; y := 2·m; Y ~ N(m, 1); unit = 4; m = 3")
    assert program.parameters["z"] == 1.5
    assert [name for name, parameter in program.network.parameters.items() if parameter.any_free] == ["m"]
    with pytest.raises(Error, match="`y` is derived"):
        changed_values(program, {"y": 1.0})


def test_ranges_are_the_same_in_a_file_and_from_python():
    program = checked(
        PAIR + "Y ~ N(0, 1); query 9 < Y <= 12, 2 > X.1 | X.2 > 1, X.2 <= 3, -1 < Y < 20, X.1 = 1, X.1 > 0"
    )
    network, question = program.network, program.steps[0].question
    assert [target.range for target in question.targets] == [Range(9, 12, False, True), Range(high=2)]
    assert question.evidence[1:] == (Within("X", Range(1, 3, False, True), 1), Within("Y", Range(-1, 20)))
    wanted = target_specs_from_names(network, ["9 < Y <= 12", "2 > X.1"])
    given = evidence_from_values(network, {"X.1": 1, "X.2": "1 < X.2 <= 3", "Y": "> -1"})
    python = assemble(network, "query", wanted, given + evidence_from_values(network, {"Y": "< 20"}))
    assert (python.targets, python.evidence[1:]) == (question.targets, question.evidence[1:])


def test_given_steps_are_no_default_targets():
    program = checked("input Y[1..2]; Y[t] ~ N(Y[t-2], 1); horizon 3; query")
    assert [target.label for target in program.steps[0].question.targets] == ["Y[3]"]


@pytest.mark.parametrize(
    "text",
    [
        "input G, x; Y : 1..3; Y ~ Ordinal(b[G] + k·x, cuts); d := b[v] - b[u]",
        "input G, x; Y ~ N(top[G]·x/(half[G] + x), tau + x^2) censored if G = u",
        "Y : real[2]; Y[1] ~ stationary; Y[t] ~ N(mu + A·(Y[t-1] - mu), q·[[1, r], [r, 1]])",
        "input Y[1]; Y[t] ~ Poisson(exp(a + season[t % 4] + b·Y[t-1]))",
        "input G; Y ~ Gamma(shape = k, mean = r[G]); r[G] := exp(c[G]); ordered c",
    ],
)
def test_a_fitted_file_means_the_same_without_the_data(text):
    source = tree(text)
    program = check(source, Schema({"G": ("u", "v")}))
    declared = program.network.parameters
    drawn = {name: np.linspace(0.1, 0.3, p.free.size).reshape(p.shape) for name, p in declared.items() if p.any_free}
    values = with_derived(declared, {**program.parameters, **drawn})
    fitted = format_source(Source("fitted.bn", fitted_source(source, program, values)))
    again = check(parse(Source("fitted.bn", fitted)))
    assert again.network.nodes == program.network.nodes
    for name, parameter in again.network.parameters.items():
        assert (parameter.kind, parameter.formula) == (declared[name].kind, declared[name].formula)
        assert_allclose(again.parameters[name], values[name], rtol=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        "input Y[1]; Y[t] ~ N(phi·(Y[t-1] - mu) + mu, v)",
        "input k; Y ~ N(top·k/(K + k), v)",
        "input x; Y ~ Bernoulli(logistic(b·(x - median)))",
        "input x; Y ~ N(top/(1 + exp((middle - x)/width)), v)",
        "Y ~ Beta(m·k, (1 - m)·k)",
        "Y ~ N(a·b, 1); a = 1; prior b ~ N(0, 1)",
    ],
)
def test_no_false_alarm(text):
    assert checked(text).network.nodes


def test_new_keywords_are_names_elsewhere():
    text = "input censored, below : {no, yes}; ordered ~ N(pi, stationary) censored if censored; Y ~ N(m[below], 1)"
    assert list(checked(text).network.variables) == ["censored", "below", "ordered", "Y"]


def test_every_family_can_be_written():
    for name, family in FAMILIES.items():
        if family.support is not Support.STATES and family.word not in ("", "N", "LogNormal"):
            values = (0.5 if s.constraint is Kind.PROBABILITY else at + 1 for at, s in enumerate(family.arguments))
            written = ", ".join(f"{s.name} = {value}" for s, value in zip(family.arguments, values, strict=True))
            assert checked(f"Y ~ {family.word}({written})").network.nodes["Y"][0].distribution.family == name


@pytest.mark.parametrize(
    ("marked", "words"),
    [
        ("Y ~ Gamma(«2», 3)", "needs a name … shape … rate"),
        ("Y ~ «Gamma(shape = 2, rate = 3, mean = 1)»", "takes 2 arguments"),
        ("Y ~ Weibull(«shap» = 2, scale = 1)", "Did you mean `shape`"),
        ("Y ~ LogNormal(0, «1»)", "`sd =` or `var =`"),
        ("Y ~ Gamma(shape = «0», rate = 1)", "cannot be 0"),
        ("Y ~ «Uniform(2, 1)»", "lower bound first"),
        ("Y ~ Binomial(«n», 0.5)", "number of trials … input"),
        ("Y ~ Binomial(«2.5», 0.5)", "number of trials"),
        ("input x; Y ~ Weibull(shape = k, scale = «a + b·x»)", "exp(a + b·x)"),
        ("X ~ N(0, 1); Y ~ Poisson(«X·exp(a)»)", "inside it"),
        (PAIR + "Y : real[2]; Y ~ N(«exp(X)», 1)", "vector … link"),
        ("Y : 1..3; Y ~ Ordinal(«a», cuts)", "cuts are the intercept"),
        ("Y : 1..3; Y ~ Ordinal(0, «[1, 0]»)", "must increase"),
        ("Y : 1..3; Y ~ Ordinal(0, «[1, 2, 3]»)", "3 entries … needs 2"),
        (COIN + "Y | Q = a ~ Poisson(1); «Y | Q = b ~ N(0, 1)»", "all counts, or all continuous"),
        (COIN + "Y ~ Bernoulli(0.5) «censored if Q = a»", "cannot be censored"),
        (COIN + "Y ~ N(0, 1) censored if Q = a «censored below if Q = a»", "twice"),
        (COIN + "hidden Q; Y ~ N(0, 1) censored if «Q = a»", "one column"),
        ("Y ~ N(0, 1) «censored if Y <= 0»", "write `censored below if Y <= 0`"),
        ("Y ~ N(0, 1) «censored if 60 < Y»", "write `censored if Y >= 60`"),
        ("Y ~ N(0, 1) censored if Y >= 0 «censored below if Y <= 0»", "twice"),
        ("input lod; Y ~ N(0, 1) censored below if «Y <= lod»", "write `censored below if C = yes`"),
        ("Y[t] ~ N(0, 1) censored if «Y[t] >= 1»", "write `censored if C[t] = yes`"),
        (COIN + "Y | Q = a ~ N(0, 1) censored if Y >= 1; «Y | Q = b ~ N(0, 1)»", "different limits"),
        ("X ~ LogNormal(0, sd = 1); Y ~ N(b·«log(X)», 1)", "`input X`"),
        ("Y ~ Gamma(shape = k, mean = 1); prior k ~ Gamma(«2», 1)", "needs a name"),
        ("Y[t] ~ N(s[«(t - 1) % 12»], 1)", "Write `t % 12`"),
        ("Y[t] ~ N(s[«t % 12 + 1»], 1)", "Write `t % 12`"),
        ("Y ~ Beta(mean = «1», precision = 2)", "cannot be 1"),
        ("Y ~ N(0, 1) «censored»", "censored if C = yes"),
        ("Y ~ N(a + b·log(«dose»), v)", "only their product … input dose"),
        ("input Height; Y ~ N(a + b·(Height - «Heigth»), v)", "nearly like a variable"),
        ("Y ~ N(m, 1); d := m + «typo»", "no value"),
        ("Y ~ N(d, 1); «d := e + 1»; e := 2·d", "derived from itself"),
        ("Y ~ N(d, 1); d := 2·m; «d» = 1", "derived … cannot have a value"),
        ("Y ~ N(d, 1); d := 2·m; «d := 3·m»", "defined twice"),
        ("Y ~ N(d, 1); d := 2·m; random «d»", "cannot be drawn"),
        ("Y ~ Bernoulli(p); «p := 2·q»; q = 0.7", "1.4 … not a probability"),
        ("Y ~ N(0, «1 - q»); q = 2", "cannot be negative"),
        ("Y ~ N(«log(q)», 1); q = 0", "no finite value"),
        ("Y : 1..2; Y ~ Cat(«[p, q]»)", "add up to 1"),
        ("Y : real[2]; Y ~ N(0, «[[u, r], [0, v]]»)", "not symmetric"),
        ("input x; Y : real[2]; «Y ~ N(0, [[1, x], [0, 1]])»", "not symmetric"),
        (COIN + "Y ~ N(m[Q], 1); d := m[«c»] - m[a]", "not a state of `Q`"),
        (COIN + "Y ~ N(m[Q], 1); d := exp(«m»)", "1 index … d[Q]"),
        (PAIR + "Y : real[2]; Y ~ N(«k·w»·X, 1); k = 1; w = [1, 2]", "vector of 2 … 2×2 matrix"),
        (COIN + "Y ~ N(m[Q], 1); ordered m; m = «[2, 1]»", "must increase"),
        ("Y ~ N(m, 1); ordered «m»", "several numbers"),
        ("X ~ N(0, 1); Y := «X·X»", "not linear"),
        ("Gauge ~ N(0, 1); Y := «Guage > 1»", "reads no variable … `Gauge`"),
        ("Y ~ N(s[«t % 12»], 1)", "not the number of a step"),
        ("Y[t] ~ N(«t % 12», 1)", "as an index"),
        ("Y[t] ~ «stationary»", "first steps"),
        ("input Y[1]; Y[t] ~ N(Y[t-1], 1); query «Y[1]»", "is an input"),
        ("Y ~ N(0, 1); query «3 < Y < 2»", "no number satisfies"),
        ("Y ~ N(0, 1); query «1 < Y > 2»", "not a range"),
        ("Y ~ N(0, 1); query | Y > 3, «Y < 2»", "impossible"),
        ("Y ~ N(0, 1); query | Y = 1, «Y > 2»", "impossible"),
        ("input x; Y ~ N(x, 1); query Y | «x > 2»", "given exactly"),
    ],
)
def test_one_fault_at_the_right_place(marked, words):
    before, culprit, after = re.split("[«»]", marked)
    [diagnostic] = diagnostics(before + culprit + after)
    assert (diagnostic.span.start, diagnostic.span.text) == (len(before.replace("; ", "\n")), culprit)
    for word in words.split(" … "):
        assert word in f"{diagnostic.message} {diagnostic.hint}"
