"""The Python API: a model, and all that can be asked of it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from bndsl_compiler.check.python_values import question_from_values, targets_from_names

from bndsl.datasets import DataSource
from bndsl.files import PathLike
from bndsl.formats.reading import read_model
from bndsl.marginals import plain
from bndsl.steps import queries
from bndsl_compiler.check.program import check
from bndsl_compiler.ir.network import Network, ancestors, case_parameters
from bndsl_compiler.ir.parameters import Parameter, Parameters
from bndsl_compiler.ir.steps import LearnOptions, Program, SeriesStep, SimulateStep, SolveStep
from bndsl_grammar.diagnostics import error, listing
from bndsl_grammar.parser import parse
from bndsl_grammar.spans import Source
from bndsl_grammar.syntax import File

if TYPE_CHECKING:
    from bndsl.steps.learning import Fit
    from bndsl.steps.scoring import Score
    from bndsl.steps.series import Decoding, Series
    from bndsl.steps.solving import Solution
    from bndsl_compiler.ir import results
    from bndsl_compiler.ir.rows import Rows

Targets = str | Sequence[str] | None
Given = Mapping[str, Any] | None


def load(path: PathLike) -> Model:
    """Open a `.bn` file, or a model in another tool's format. Its steps are not run."""
    return _checked(read_model(path), Path(path).parent)


def loads(text: str) -> Model:
    """A model from its text. Paths in it are relative to the working directory."""
    return _checked(Source("<model>", text), Path())


def _checked(source: Source, folder: Path) -> Model:
    tree = parse(source)
    return Model(tree, check(tree), folder)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A checked network with its values. It never changes: `learn` and `solve` give new ones.

    `data` is a path, a pandas or polars frame, or a dict of arrays; None means the table of the file's `data` step.
    Further keywords are that step's parts: `columns` (its `with`), `by`, `missing`, `weight`, `time`, `every`, `sheet`.
    """

    tree: File
    program: Program
    folder: Path
    found_states: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # taken from data
    revalued: bool = False  # the values are no longer those of the text
    training: tuple[Rows, results.Fit] | None = None
    strategy: tuple[Network, Parameters] | None = None  # the network with a policy in place of each decision

    def __repr__(self) -> str:
        return f"<bndsl.Model of {listing(self.variables) or 'no variables'}>"

    @property
    def network(self) -> Network:
        return self.program.network

    @property
    def variables(self) -> dict[str, tuple[str, ...] | None]:
        """Each variable's states; None for a continuous one."""
        return {name: variable.states for name, variable in self.network.variables.items() if not variable.auxiliary}

    @property
    def parameters(self) -> dict[str, Any]:
        """A copy of each parameter's value, with NaN where it has none."""
        named = (name for name, parameter in self.network.parameters.items() if not parameter.literal)
        return {name: plain(np.array(self.program.parameters[name])) for name in named}

    @property
    def text(self) -> str:
        """The model as a `.bn` file, learned values included."""
        if not self.revalued:
            return self.tree.span.source.text
        from bndsl_compiler.check.rewriting import fitted_source

        return fitted_source(self.tree, self.program, self.program.parameters)

    def save(self, path: PathLike) -> None:
        """Write a `.bn` file or, by the extension, another tool's format."""
        from bndsl.formats.writing import write_model

        write_model(self, path)

    def learn(
        self,
        data: Any = None,
        *,
        iterations: int = LearnOptions().iterations,
        restarts: int | None = None,
        tolerance: float = LearnOptions().tolerance,
        seed: int = 0,
        **table: Any,
    ) -> Fit:
        """Maximum likelihood, or the mode where there are priors: in closed form if there is one, else by EM."""
        from bndsl.steps.learning import learn

        if not tolerance >= 0:
            raise error(f"`tolerance` must be 0 or more, not {tolerance!r}")
        restarts = None if restarts is None else whole("restarts", restarts)
        options = LearnOptions(whole("iterations", iterations), restarts, tolerance)
        return learn(*DataSource.chosen(self, data, table).read(self), options, whole("seed", seed, least=0))

    def score(self, data: Any = None, **table: Any) -> Score:
        from bndsl.steps.scoring import score

        return score(*DataSource.chosen(self, data, table).read(self))

    def predict(self, data: Any = None, targets: Targets = None, **table: Any) -> Any:
        """The table, with each row's posterior of the targets given its other cells; by default, of its empty ones."""
        from bndsl.steps.prediction import predict

        prediction = predict(self, DataSource.chosen(self, data, table), _names(targets))
        for note in prediction.notes:
            warnings.warn(note, stacklevel=2)
        return prediction.frame

    def query(self, targets: Targets = None, evidence: Given = None, do: Given = None) -> queries.Posterior:
        """The marginal of each target; by default, of every variable that is not given."""
        return self._ask("query", targets, evidence, do)

    def joint(self, targets: Targets, evidence: Given = None, do: Given = None) -> queries.JointPosterior:
        return self._ask("joint", targets, evidence, do)

    def map(self, targets: Targets = None, evidence: Given = None, do: Given = None) -> queries.MostProbable:
        """The most probable states of the targets together; by default, of every discrete variable not given."""
        return self._ask("map", targets, evidence, do)

    def sample(
        self,
        n: int,
        *,
        length: int | None = None,
        evidence: Given = None,
        do: Given = None,
        inputs: Any = None,
        seed: int = 0,
    ) -> Any:
        """A polars frame of `n` rows, or of `n` sequences of `length` steps. `inputs` is a table of their values."""
        from bndsl.steps.simulation import draw_rows
        from bndsl.tables.writing import rows_to_frame

        self.require_values()
        given = question_from_values(self.network, "query", None, evidence, do).evidence if evidence or do else ()
        step = SimulateStep(whole("n", n), given, 0 if length is None else whole("length", length))
        rows = None if inputs is None else DataSource.chosen(self, inputs, {}).read(self, absent_ok=True)[1].rows
        return rows_to_frame(draw_rows(self, step, np.random.default_rng(whole("seed", seed, 0)), rows), self.network)

    def filter(self, data: Any = None, targets: Targets = None, **table: Any) -> Series:
        """Each step given the data up to it; by default, of the hidden variables."""
        return self._follow("filter", data, targets, table)

    def smooth(self, data: Any = None, targets: Targets = None, **table: Any) -> Series:
        """Each step given all of its sequence."""
        return self._follow("smooth", data, targets, table)

    def decode(self, data: Any = None, targets: Targets = None, **table: Any) -> Decoding:
        """The most probable path of discrete variables."""
        return self._follow("decode", data, targets, table)

    def forecast(self, data: Any = None, targets: Targets = None, *, horizon: int = 1, **table: Any) -> Series:
        """The `horizon` steps after each sequence; by default, of every variable."""
        return self._follow("forecast", data, targets, table, whole("horizon", horizon))

    def solve(self, *, budget: int | None = None, horizon: int | None = None) -> Solution:
        """The best policy. `budget` counts the search's nodes; by default it has about a minute's work."""
        from bndsl.steps.solving import solve

        length = (self.network.horizon or 0) if horizon is None else whole("horizon", horizon)
        return solve(self, SolveStep(None if budget is None else whole("budget", budget), length))

    def to_numpyro(self) -> Callable[..., Any]:
        """The model function of the module that `bndsl compile` prints."""
        from bndsl_compiler.sampling.loading import model_function

        self.require_states()
        return model_function(*self.acting)

    @property
    def acting(self) -> tuple[Network, Parameters]:
        """What queries run on: decisions follow the policy, once there is one."""
        if self.strategy is None:
            return self.program.network, self.program.parameters
        network, with_policy = self.strategy
        return network, {**with_policy, **self.program.parameters}

    @cached_property
    def unset(self) -> Mapping[str, Parameter]:
        """The parameters that lack a value, wholly or in part."""
        values = self.program.parameters
        return {
            name: p
            for name, p in self.network.parameters.items()
            if not values[name].size or np.isnan(values[name]).any()
        }

    def with_values(self, parameters: Parameters) -> Model:
        return replace(self, program=replace(self.program, parameters=parameters), revalued=True, training=None)

    def require_states(self) -> None:
        if names := self.program.undeclared:
            hint = f"Declare them, as in `{names[0]} : {{a, b}}`, or learn from data that shows them."
            raise error(f"the states of {listing(names)} are not known", self.network.variables[names[0]].span, hint)

    def require_values(
        self, network: Network | None = None, names: Iterable[str] = (), cut: Collection[str] = ()
    ) -> None:
        """Every parameter has a value; given a `network`, those of `names` and their ancestors, short of `cut`."""
        if not self.unset:
            return
        self.require_states()
        needed = self.unset.keys() if network is None else _parameters_above(network, names, cut)
        if lacking := [name for name in self.unset if name in needed]:
            hint = f"Give a value (`{lacking[0]} = …`), or put `learn` or `random` before this step."
            raise error(f"this step needs a value for {listing(lacking)}", hint=hint)

    def _ask(self, kind: queries.Kind, targets: Targets, evidence: Given, do: Given) -> Any:
        if self.unset:
            self.require_states()
        return queries.answer(self, kind, question_from_values(self.network, kind, _names(targets), evidence, do))

    def _follow(
        self,
        kind: Literal["filter", "smooth", "decode", "forecast"],
        data: Any,
        targets: Targets,
        table: Mapping[str, Any],
        horizon: int = 0,
    ) -> Any:
        from bndsl.steps.series import follow_series

        model, found = DataSource.chosen(self, data, table).read(self)
        return follow_series(
            model, found, SeriesStep(kind, targets_from_names(model.network, _names(targets), kind), horizon)
        )


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise error(f"`{name}` must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _names(targets: Targets) -> Sequence[str] | None:
    return [targets] if isinstance(targets, str) else None if targets is None else list(targets)


def _parameters_above(network: Network, names: Iterable[str], cut: Collection[str]) -> set[str]:
    return {
        parameter
        for name in ancestors(network, names, cut) - set(cut)
        for case in network.nodes.get(name, ())
        for parameter in case_parameters(case)
    }
