"""The steps of static networks, mostly on those of the bnlearn repository."""

import gzip
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyagrum as gum
from numpy.testing import assert_allclose
from sklearn import datasets
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.naive_bayes import GaussianNB
from timing import NETWORKS

import bndsl
from jobs import Race, as_high, components, job, same, unplanned, with_missing

ENGINES = (gum.ShaferShenoyInference, gum.LazyPropagation)
gum.setNumberOfThreads(1)


def bif_text(name):
    return gzip.decompress((NETWORKS / f"{name}.bif.gz").read_bytes()).decode()


def load_both(name):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"{name}.bif")).write_text(bif_text(name), encoding="utf-8")
        return bndsl.load(path), gum.loadBN(str(path))


def a_fifth_observed(model, count=1):
    names = np.random.default_rng(0).choice(list(model.variables), len(model.variables) // 5, replace=False)
    return model.sample(count).select(names.tolist()).cast(pl.String).to_dicts()


def marginals(model, evidence):
    return {name: marginal.probs for name, marginal in model.query(evidence=evidence).items()}


def peer_marginals(engine, evidence, names):
    engine.setEvidence(evidence)
    engine.makeInference()
    return {name: engine.posterior(name) for name in names if name not in evidence}


def same_marginals(ours, theirs):
    for name, table in theirs.items():
        same(list(ours[name].values()), table.toarray())


def given(network, evidence):
    engine = gum.LazyPropagation(network)
    engine.setEvidence(evidence)
    return engine


@job("`query` all marginals: {}", "pyAgrum", ("sachs", "alarm", "hepar2", "andes", "pigs", "water", "munin", "link"))
def _(name):
    model, network = load_both(name)
    (evidence,), names = a_fifth_observed(model), list(model.variables)
    peers = [lambda make=make: peer_marginals(make(network), evidence, names) for make in ENGINES]
    return Race(lambda: marginals(unplanned(model), evidence), peers, same_marginals)


@job("`query` 100 times with the same variables observed: {}", "pyAgrum", ("sachs", "alarm", "hepar2"))
def _(name):
    model, network = load_both(name)
    cases, names, engines = a_fifth_observed(model, 100), list(model.variables), [make(network) for make in ENGINES]
    peers = [lambda e=e: [peer_marginals(e, case, names) for case in cases][-1] for e in engines]
    return Race(lambda: [marginals(model, case) for case in cases][-1], peers, same_marginals)


@job("`{}` of three variables: alarm", "pyAgrum", ("joint", "map"))
def _(step):
    model, network = load_both("alarm")
    evidence, names = {"BP": "LOW", "CVP": "HIGH", "HRBP": "HIGH"}, ["HYPOVOLEMIA", "LVFAILURE", "ANAPHYLAXIS"]

    def theirs():
        engine = given(network, evidence)
        engine.addJointTarget(set(names))
        return engine.jointPosterior(set(names))

    if step == "map":
        return Race(lambda: unplanned(model).map(names, evidence).prob, lambda: theirs().max())
    return Race(
        lambda: unplanned(model).joint(names, evidence).probs, lambda: theirs().reorganize(names[::-1]).toarray()
    )


@job("`effect`: alarm", "pyAgrum")
def _():
    model, network = load_both("alarm")

    def theirs():
        cut = gum.BayesNet(network)
        for parent in network.parents("STROKEVOLUME"):
            cut.eraseArc(parent, network.idFromName("STROKEVOLUME"))
        cut.cpt("STROKEVOLUME").fillWith(1).normalize()
        return [given(cut, {"STROKEVOLUME": state}).posterior("BP").toarray() for state in range(3)]

    return Race(lambda: unplanned(model).effect("STROKEVOLUME", "BP").levels["BP"], theirs)


@job("`rank` all variables: alarm", "pyAgrum")
def _():
    model, network = load_both("alarm")
    about = "LVFAILURE"

    def theirs():
        others = [name for name in model.variables if name != about]
        return {n: gum.InformationTheory(gum.LazyPropagation(network), about, n).mutualInformationXY() for n in others}

    def check(ours, theirs):
        same([ours[name] for name in theirs], list(theirs.values()))

    return Race(lambda: unplanned(model).rank(about=about), theirs, check)


@job("`solve`: the oil wildcatter", "pyAgrum")
def _():
    model = bndsl.load(Path(__file__).parents[2] / "models" / "oil.bn")
    diagram = gum.fastID("Oil[3]->Seismic[4]->*Drill[2]->$Profit<-Oil;*Test[2]->Seismic;Test->Drill;Test->$Fee")
    diagram.cpt("Oil").fillWith([0.5, 0.3, 0.2])
    for oil, pattern in enumerate(model.parameters["pattern"]):
        for test, probs in enumerate([pattern.tolist(), [0, 0, 0, 1]]):
            diagram.cpt("Seismic")[{"Oil": oil, "Test": test}] = probs
            diagram.utility("Profit")[{"Oil": oil, "Drill": test}] = model.parameters["payoff"][test, oil]
    diagram.utility("Fee").fillWith(model.parameters["fee"].tolist())

    def theirs():
        engine = gum.ShaferShenoyLIMIDInference(diagram)
        engine.makeInference()
        return engine.MEU()["mean"]

    return Race(lambda: unplanned(model).solve().expected_utility, theirs)


@job("`sample` 10,000 rows: alarm", "pyAgrum")
def _():
    model, network = load_both("alarm")

    def check(ours, theirs):
        assert_allclose((ours["BP"] == "LOW").mean(), (theirs["BP"] == "LOW").mean(), atol=0.04)

    return Race(lambda: unplanned(model).sample(10_000), lambda: gum.generateSample(network, 10_000)[0], check)


@job("`predict` 10,000 rows, a fifth missing: {}", "pyAgrum", ("alarm", "win95pts", "insurance", "hailfinder"))
def _(name, count=10_000, peer_count=100):
    model, network = load_both(name)
    frame, names = with_missing(model.sample(count)), list(model.variables)
    cases = [{k: v for k, v in row.items() if v is not None} for row in frame[:peer_count].cast(pl.String).to_dicts()]
    engines = [make(network) for make in ENGINES]
    peers = [lambda e=e: [peer_marginals(e, case, names) for case in cases] for e in engines]

    def check(ours, theirs):
        for row, tables in enumerate(theirs):
            for name, table in tables.items():
                same([ours[row, f"{name}={state}"] for state in model.variables[name]], table.toarray())

    return Race(lambda: unplanned(model).predict(frame), peers, check, count / peer_count)


@job("`score` a classifier on ten folds: wine", "scikit-learn")
def _():
    points, kinds = datasets.load_wine(return_X_y=True)
    model = bndsl.loads("K : 0..2\nX : real[13]\nK ~ Cat(p)\nX ~ N(m[K], S[K])\ndiag S")
    frame = components(points).with_columns(K=kinds)
    folds = PredefinedSplit(model.score(frame, "K", folds=10).row_folds)

    def theirs():
        shares = cross_val_score(GaussianNB(), points, kinds, cv=folds)
        return np.average(shares, weights=np.bincount(folds.test_fold))

    return Race(lambda: unplanned(model).score(frame, "K", folds=10).metrics["accuracy"], theirs, as_high)


@job("`learn` tables from 500,000 rows: {}, as `{}`", "pgmpy", product(("alarm", "insurance"), ("category", "str")))
def _(name, dtype):
    from pgmpy.models import DiscreteBayesianNetwork

    model = bndsl.load(NETWORKS / f"{name}.bif.gz")
    frame, parents = model.sample(500_000).to_pandas().astype(dtype), model.network.parents
    arrows = [(parent, child) for child in parents for parent in parents[child]]

    def check(ours, theirs):
        for table in (table for table in theirs.cpds if len(table.variables) == 1):
            probs = ours.model.query(table.variable)[table.variable].probs
            same([probs[state] for state in table.state_names[table.variable]], table.values)

    return Race(lambda: unplanned(model).learn(frame), lambda: DiscreteBayesianNetwork(arrows).fit(frame), check)


@job("`learn` regressions from 500,000 rows: {}", "pgmpy", ("ecoli70", "magic-niab"))
def _(name):
    from pgmpy.models import LinearGaussianBayesianNetwork

    model = bndsl.load(NETWORKS / f"{name}.json")
    names = {name: f"V{number}" for number, name in enumerate(model.variables)}
    frame = pd.DataFrame({names[column.name]: column.to_numpy() for column in model.sample(500_000)})
    parents = {names[name]: [names[parent] for parent in own] for name, own in model.network.parents.items()}
    terms = {name: "".join(f" + {parent}_{name}·{parent}" for parent in parents[name]) for name in parents}
    blank = bndsl.loads("\n".join(f"{name} ~ N(b_{name}{terms[name]}, v_{name})" for name in parents))
    arrows = [(parent, child) for child in parents for parent in parents[child]]

    def check(ours, theirs):
        for node in theirs.cpds:
            keys = [f"b_{node.variable}", *(f"{parent}_{node.variable}" for parent in node.evidence)]
            same([ours.parameters[key] for key in keys], node.beta)

    return Race(lambda: unplanned(blank).learn(frame), lambda: LinearGaussianBayesianNetwork(arrows).fit(frame), check)


@job("`learn` by three EM steps, 10,000 rows, a fifth missing: alarm", "pyAgrum")
def _(count=10_000, peer_count=100):
    model, network = load_both("alarm")
    frame = with_missing(model.sample(count))
    some = frame[:peer_count].cast(pl.String).fill_null("?").to_pandas()

    def theirs():
        learner = gum.BNLearner(some, network, ["?"])
        learner.useSmoothingPrior(1e-9)
        learner.useEMWithDiffCriterion(1e-300, 0.0)
        learner.EMsetMaxIter(3)
        return learner.learnParameters(network), learner.EMnbrIterations()

    def check(_, theirs):
        ours = model.learn(frame[:peer_count], iterations=theirs[1], tolerance=0).model.query()
        for name, table in peer_marginals(gum.LazyPropagation(theirs[0]), {}, model.variables).items():
            assert_allclose(list(ours[name].probs.values()), table.toarray(), atol=1e-3)

    return Race(lambda: unplanned(model).learn(frame, iterations=3, tolerance=0), theirs, check, count / peer_count)


@job("`learn` by ten EM steps, 200,000 rows: 8 Gaussians in 8 dimensions", "scikit-learn")
def _(size=8, count=200_000):
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 2, (size, size))
    points, start = centres[rng.integers(size, size=count)] + rng.normal(size=(count, size)), centres + 0.5
    weights, frame = [1 / size] * size, components(points)
    text = f"hidden K : 1..{size}\nX : real[{size}]\nK ~ Cat(pi)\nX ~ N(mu[K], S[K])"
    model = bndsl.loads(f"{text}\npi = {weights}\nmu = {start.tolist()}\nS = 1")
    peer = GaussianMixture(size, max_iter=10, tol=0, reg_covar=0, init_params="random_from_data")
    peer.set_params(weights_init=weights, means_init=start, precisions_init=np.array([np.eye(size)] * size))
    return Race(
        lambda: unplanned(model).learn(frame, iterations=10, tolerance=0).parameters["S"],
        lambda: peer.fit(points).covariances_,
    )


def search(frame, theirs):
    """Race the search alone, since no peer has a bootstrap. Our BIC scores both graphs."""

    def check(ours, arrows):
        others = [(a, b) for a in frame for b in frame if (a, b) not in arrows]
        as_high(-ours.bic, -bndsl.discover(frame, require=arrows, forbid=others, bootstrap=0).bic)

    return Race(lambda: bndsl.discover(frame, bootstrap=0), theirs, check)


@job("`discover` from 10,000 rows: {}", "pyAgrum", ("alarm", "hepar2"))
def _(name):
    frame = bndsl.load(NETWORKS / f"{name}.bif.gz").sample(10_000).to_pandas()

    def theirs():
        learner = gum.BNLearner(frame)
        learner.setNumberOfThreads(1)
        learner.useLocalSearchWithTabuList()
        learner.useScoreBIC()
        learner.useNoPrior()
        return {(learner.nameFromId(a), learner.nameFromId(b)) for a, b in learner.learnDAG().arcs()}

    return search(frame, theirs)


@job("`discover` among 13 measurements: wine", "pgmpy")
def _():
    from pgmpy.estimators import HillClimbSearch

    frame = components(datasets.load_wine().data).to_pandas().rename(columns=lambda name: name.replace(".", ""))
    return search(frame, lambda: set(HillClimbSearch(frame).estimate("bic-g", show_progress=False).edges()))
