"""How often the verdict agrees, and how often it raises a false alarm, when the exact answer is right.

python benchmarks/verdict.py [RUNS [FIRST_SEED]]

A run checks one step under a new seed, and each kind of step gets an equal share of the runs. The seed sets the
sampler, the folds, the `random` values and the simulated data, and so the fits. The target is at most one `disagree`
in 1,000 runs.
"""

import timing  # noqa: F401

# isort: split

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import bndsl
from bndsl.runner.outcomes import Outcome
from bndsl.runner.registry import entry_of
from bndsl.runner.runner import Runner
from bndsl.verification.checks import CHECKED
from bndsl.verification.record import Sampling, Status
from bndsl_compiler.ir.steps import Step

MODELS = Path(__file__).parents[1] / "models"
# The gallery has few steps of some kinds, and a check that draws nothing would only repeat itself on the same values.
MORE = {
    "diagnosis": """
        A, B, C, D : 1..3
        A ~ Cat(a)
        B ~ Cat(b[A])
        C ~ Cat(c[A])
        D ~ Cat(d[B, C])
        x ~ N(m[B], v[B])
        random
        joint A, B | D = 1
        map A, C | D = 2
        effect B on D
        effect A on x
        rank B, C, D for A
        sensitivity A = 1 | D = 3
        simulate 400
        score
        score A
        score x, folds = 3
        learn
        query A | D = 1 with interval = 0.95
        effect A on x with interval = 0.8
    """,
    "treatment": """
        Ill, Test, Well : {no, yes}
        decision Treat : {no, yes} | Test
        Ill ~ Cat(ill)
        Test ~ Cat(test[Ill])
        Well ~ Cat(well[Ill, Treat])
        utility Health = health[Well] + cost[Treat]
        health = [0, 10]
        cost = [0, -1]
        random
        solve
    """,
    "logistic": """
        x ~ N(0, 1)
        Y : 0..1
        Y ~ Cat(softmax(a + b·x))
        a = [0, 0.3]
        b = [0, 1]
        simulate 200
        score Y, folds = 4
        learn
        query Y | x = 1 with interval = 0.9
    """,
    "autoregression": """
        y[1] ~ N(0, 1)
        y[t] ~ N(c + w·y[t-1], v)
        c = 1
        w = 0.6
        v = 0.5
        simulate 4, length = 15
        score folds = 2
        learn
        forecast y, horizon = 2 with interval = 0.9
    """,
    "risk": """
        G, Ill : {no, yes}
        G ~ Cat(g)
        x ~ N(m[G], 1)
        Ill ~ Bernoulli(logistic(-4 + b·x))
        visits ~ Poisson(exp(0.5 + c·x))
        cost ~ LogNormal(x, sd = 1)
        Alarm := x > 4
        random
        query Ill, Alarm, visits, cost, visits > 30
        query G, x | Ill = yes, visits = 4
        query G, Ill, 3 < x < 5 | Alarm = yes
        joint G, x | cost > 40
        map G, Ill | visits = 0
        effect G on Ill
    """,
    "survival": """
        input lost : {no, yes}
        G : {no, yes}
        G ~ Cat(g)
        T ~ Weibull(shape = 1.5, scale = exp(a[G])) censored if lost = yes
        error ~ StudentT(1.5, m[G], scale = 2)
        random
        query G, T, T > 3, error | T = 1, lost = yes
        sensitivity 2 < T < 3 | T > 1
        effect G on T
    """,
    "hidden level": """
        hidden x
        x[1] ~ N(1, 0.5)
        x[t] ~ N(0.2 + 0.8·x[t-1], 0.1)
        y[t] ~ Poisson(exp(x[t] + s[t % 2]))
        s = [0, 0.5]
        simulate 1, length = 24
        smooth x
        forecast x, y, horizon = 2
    """,
}


def kind_of(step: Step) -> str:
    """Return the keyword, or the name of the clause that has a check of its own."""
    if getattr(step, "interval", None):
        return "interval"
    return "held out" if step.keyword == "score" and (step.folds or step.target) else step.keyword


def shares(models: dict[str, bndsl.Model], runs: int) -> dict[str, Counter[int]]:
    """Return, for each model, the number of runs of the step at each position."""
    places = defaultdict(list)
    for name, model in models.items():
        for position, step in enumerate(Runner(model).steps):
            if step.keyword in CHECKED:
                places[kind_of(step)].append((name, position))
    found: dict[str, Counter[int]] = {name: Counter() for name in models}
    for turns in islice(cycle([cycle(own) for own in places.values()]), runs):
        name, position = next(turns)
        found[name][position] += 1
    return found


def outcomes(model: bndsl.Model, positions: list[int], seed: int) -> Iterator[Outcome]:
    """Perform the steps at these positions, and of the others only those that they rest on."""
    runner = Runner(model, seed=seed)
    wanted = [runner.steps[position] for position in positions]
    steps = [
        step for step in runner.steps[: max(positions) + 1] if step in wanted or entry_of(step).writes != "nothing"
    ]
    return (outcome for outcome in runner.perform(steps) if outcome.step in wanted)


def main(runs: int = 1000, first_seed: int = 1) -> bool:
    models = {name: bndsl.loads(text) for name, text in MORE.items()}
    models |= {path.stem: bndsl.load(path) for path in sorted(MODELS.glob("*.bn"))}
    counts: dict[str, Counter[Status | None]] = defaultdict(Counter)
    seconds: dict[str, float] = defaultdict(float)
    clock = time.process_time()
    for name, share in shares(models, runs).items():  # one model at a time, so that each compiles once
        for turn in range(max(share.values(), default=0)):
            seed = first_seed + turn
            for outcome in outcomes(models[name], [position for position in share if share[position] > turn], seed):
                outcome.verify(Sampling(seed, keep_draws=False))
                kind, before, clock = kind_of(outcome.step), clock, time.process_time()
                counts[kind][outcome.status] += 1
                seconds[kind] += clock - before
                if outcome.status is not Status.AGREE:
                    reasons = [outcome.verdict.reason, *(part.reason for part in outcome.unchecked[:1])]
                    print(f"{name}, {outcome.label}, seed {seed}: {outcome.status}: {'; '.join(reasons)}", flush=True)
    total = counts["all"] = sum(counts.values(), Counter())
    seconds["all"] = sum(seconds.values())
    statuses = {**{status: status.value for status in Status}, None: "not compared"}
    print(f"{'':12}{''.join(f'{title:>14}' for title in statuses.values())}  CPU seconds")
    for kind, own in counts.items():
        print(f"{kind:12}{''.join(f'{own[status]:14}' for status in statuses)}  {seconds[kind]:11.0f}")
    return total[Status.DISAGREE] <= max(1, runs // 1000) and total[Status.AGREE] >= 0.95 * runs


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
