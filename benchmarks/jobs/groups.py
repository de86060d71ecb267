"""Mixed models against lme4, on its own data sets; and the growth of time with levels and with a plate's members."""

import numpy as np
import polars as pl

import bndsl
from jobs import Race, as_high, growth, job, lme4, unplanned

SLOPES = """
group Subject
input Days
hidden u : real[level, slope]
u[Subject] ~ N(0, G)
Reaction ~ N(a + u[Subject].level + (b + u[Subject].slope)·Days, v)
"""
INSTEVAL = "y ~ service + (1 | s) + (1 | d) + (1 | dept)"


def intercepts(line, *groups):
    """Return a model with an effect of each group, whose sum fills the `{}` of the line."""
    lines = (f"group {group}\nhidden u_{group}\nu_{group}[{group}] ~ N(0, v_{group})\n" for group in groups)
    return "".join(lines) + line.format(" + ".join(f"u_{group}[{group}]" for group in groups))


FITS = {
    "sleepstudy: correlated slopes": (SLOPES, "lmer(Reaction ~ Days + (Days | Subject), {}, REML = FALSE)"),
    "sleepstudy: the same by REML": (SLOPES, "lmer(Reaction ~ Days + (Days | Subject), {})"),
    "Penicillin: two crossed effects": (
        intercepts("diameter ~ N(a + {}, v)", "plate", "sample"),
        "lmer(diameter ~ (1 | plate) + (1 | sample), {}, REML = FALSE)",
    ),
    "Pastes: nested effects": (
        intercepts("strength ~ N(a + {}, v)", "batch", "sample"),
        "lmer(strength ~ (1 | batch) + (1 | sample), {}, REML = FALSE)",
    ),
    "InstEval: three crossed effects, 73,421 rows, 4,114 levels": (
        intercepts("input service\ny ~ N(a + b·service + {}, v)", "s", "d", "dept"),
        f"lmer({INSTEVAL}, {{}}, REML = FALSE)",
    ),
    "cbpp: binomial, one effect": (
        intercepts("input size, period\nincidence ~ Binomial(size, logistic(a + b[period] + {}))", "herd"),
        "glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), {}, binomial)",
    ),
    "VerbAgg: logistic, crossed, 7,584 rows": (
        intercepts(
            "input Anger, btype\nr2 : {{N, Y}}\nr2 ~ Bernoulli(logistic(a + b·Anger + c[btype] + {}), success = Y)",
            "id",
            "item",
        ),
        "glmer(r2 ~ Anger + btype + (1 | id) + (1 | item), {}, binomial)",
    ),
}


@job("`learn` {}", "lme4", FITS)
def _(name):
    (text, call), table = FITS[name], name.partition(":")[0]
    model, frame, reml = bndsl.loads(text), lme4.data_set(table), "REML" in name

    def ours():
        fit = unplanned(model).learn(frame, reml=reml)
        return fit.exact.restricted_loglik if reml else fit.loglik

    return Race(ours, lambda: lme4.loglik(call.format(table)), as_high)


def levels_table(levels):
    """Five rows for each level of `g`, which is nested in `outer` and crossed with 50 levels of `h`."""
    rng = np.random.default_rng(0)
    g, h, x = rng.permutation(5 * levels) // 5, rng.integers(50, size=5 * levels), rng.normal(size=5 * levels)
    effects = rng.normal(size=(3, levels))
    y = effects[0, g] + effects[1, g] * x + effects[2, g // 10] + effects[2, -h] + rng.normal(size=len(g))
    return pl.DataFrame({"g": g, "outer": g // 10, "h": h, "Days": x, "y": y, "ill": (y > 0) * 1})


LEVELS = {
    "slopes": SLOPES.replace("Subject", "g").replace("Reaction", "y"),
    "nested effects": intercepts("y ~ N(a + {}, v)", "outer", "g"),
    "crossed effects": intercepts("y ~ N(a + {}, v)", "g", "h"),
    "a logistic effect": intercepts("ill ~ Bernoulli(logistic(a + {}))", "g"),
    "latent classes": "group g\nhidden k : 1..2\nk[g] ~ Cat(p)\nill ~ Bernoulli(q[k[g]])",
}

for name, text in LEVELS.items():

    @growth(f"`learn` {name}: levels", 3000, 30_000)
    def _(levels, text=text):
        model, frame = bndsl.loads(text), levels_table(levels)
        return lambda: unplanned(model).learn(frame)


PLATES = {
    "k out of n": (
        "Supply ~ Bernoulli(0.1)\nPump[i] ~ Bernoulli(wear[Supply])\nwear = [0.001, 0.008]\n"
        "Down := count(Pump[i] = 1) >= 3",
        ["Supply", "Pump[1]"],
        {"Down": "yes"},
    ),
    "a Gaussian sum": ("Level ~ N(10, 4)\nReading[i] ~ N(Level, 1)\nTotal := sum(Reading[i])", ["Level"], {"Total": 9}),
}

for name, question in PLATES.items():

    @growth(f"load and `query` {name}: members of a plate", 200, 2000)
    def _(members, question=question):
        return lambda: bndsl.loads(f"plate i : 1..{members}\n{question[0]}").query(*question[1:])
