"""The base class of every step's result."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bndsl.core.names import unused
from bndsl.core.resources import whole_number
from bndsl.render.arviz import LabelledDraws
from bndsl.render.blocks import Block, Text
from bndsl.render.plots.panel import Panel
from bndsl.render.terminal import plain_text
from bndsl.steps.caveats import Caveats, not_yet_said
from bndsl.verification.problem import Problem
from bndsl.verification.record import Sampling, Verdict
from bndsl_grammar.diagnostics import error

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure


class Result(ABC):
    """The result of a step. It prints as the command line does, and shows as HTML in a notebook.

    A subclass supplies its JSON entry, its blocks, its columns, its panels and the problem that it answers.
    """

    keyword: str  # the step's name in JSON
    has_chains = False
    caveats: Caveats | None = None  # finds the notes of the model that apply to this result

    @abstractmethod
    def entry(self) -> dict[str, Any]:
        """Return the exact engine's part of the step's JSON entry, which may hold NumPy arrays."""

    @abstractmethod
    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        """Return the paragraphs and tables that display the result. `verdict` adds the sampler's column to them."""

    @abstractmethod
    def columns(self) -> Mapping[str, Any]:
        """Return the result as the columns of one table."""

    @property
    @abstractmethod
    def problem(self) -> Problem:
        """The inputs of the step."""

    def run_sampler(self, sampling: Sampling) -> Verdict:
        """Check the JSON entry against the NumPyro model. No other method imports JAX."""
        from bndsl.verification.checks import verify

        return verify(self.problem, self.entry(), sampling)

    def panels(self, verdict: Verdict | None = None) -> Iterable[Panel]:
        """Return the plots of the result. `verdict` adds the sampler's draws to them."""
        return ()

    def chains(self, draws: Mapping[str, Any]) -> LabelledDraws:
        """Select and label the sampler's draws for ArviZ. A class that overrides this sets `has_chains`."""
        return ()

    def own_notes(self) -> list[str]:
        """Return the notes on this step itself, which `blocks` already includes."""
        return []

    @property
    def notes(self) -> list[str]:
        """The caveats on this result, such as that it uses a parameter value that no row of the data informs."""
        return [*self.own_notes(), *self._model_notes()]

    def noted(self, caveats: Caveats) -> Self:
        """Attach the caveats, and return the result."""
        self.caveats = caveats
        return self

    def shown(self, verdict: Verdict | None = None) -> list[Block]:
        """Return the blocks, followed by the model's notes that apply."""
        return [*self.blocks(verdict), *(Text(sentence, "inconclusive") for sentence in self._model_notes())]

    def _model_notes(self) -> list[str]:
        return not_yet_said(self.caveats.sentences, self.own_notes()) if self.caveats else []

    def verify(self, seed: int = 0, draws: int | None = None) -> Verdict:
        """Check this result by MCMC.

        Args:
            seed: The sampler's seed.
            draws: The number of samples that each chain keeps. By default, the sampler chooses.

        Returns:
            The verdict, whose `status` is `agree`, `partial`, `inconclusive` or `disagree`, or None if nothing was
                compared. `unchecked` lists the numbers that it does not cover.
        """
        return self.run_sampler(sampling_options(seed, draws))

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain lists, dicts and numbers, with the keys that `--json` prints."""
        return strict_json(self.entry() | {"notes": self.notes})

    def to_frame(self) -> pl.DataFrame:
        """Return the result as a polars frame."""
        import polars as pl

        return pl.DataFrame(dict(self.columns()), strict=False)

    def plot(
        self, only: str | Sequence[str] | None = None, *, verdict: Verdict | None = None, **options: Any
    ) -> Figure:
        """Plot the result.

        Args:
            only: The name or names of the panels to draw. By default, all of them.
            verdict: The result of `verify`, whose samples are drawn too.
            **options: `ax`, to draw one panel on existing axes, or options of matplotlib's `Figure`.

        Returns:
            A matplotlib figure.
        """
        from bndsl.render.plots.figures import figure_of

        return figure_of(self.panels(verdict), only, **options)

    def to_arviz(self, seed: int = 0, draws: int | None = None) -> Any:
        """Run the sampler on a `learn`, `query`, `joint` or `map` step, and return its chains for ArviZ.

        Args:
            seed: The sampler's seed.
            draws: The number of samples that each chain keeps. By default, the sampler chooses.

        Returns:
            ArviZ's inference data, with a fit's parameters or a question's targets. A discrete target is one-hot
                encoded.
        """
        from bndsl.render.arviz import to_arviz

        if not self.has_chains:
            raise error(
                f"`{self.keyword}` has no chains",
                hint="Those of `learn`, `query`, `joint` and `map` are kept.",
            )

        def sample() -> dict[str, LabelledDraws]:
            verdict = self.verify(seed, draws)
            if not verdict.draws:
                raise error(f"no chains were kept: {' '.join([verdict.reason, *verdict.notes])}")
            return {"posterior": self.chains(verdict.draws)}

        return to_arviz(sample)

    def _repr_html_(self) -> str:
        from bndsl.render.html import cell_html, result_html

        return cell_html(result_html(self.shown(), self.panels())[0])

    def __repr__(self) -> str:
        return plain_text(self.shown())


def strict_json(value: Any) -> Any:
    """Convert to plain lists, dicts and numbers, with None for a number that is not finite."""
    if isinstance(value, np.ndarray | np.generic):
        finite = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if finite else strict_json(value.tolist())
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_columns(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> dict[str, list[Any]]:
    """Transpose rows into named columns. A repeated title gets a numeric suffix."""
    taken: set[str] = set()
    return {unused(title, taken): [row[i] for row in rows] for i, title in enumerate(header)}


def sampling_options(seed: Any, draws: Any) -> Sampling:
    return Sampling(
        whole_number("seed", seed, least=0), None if draws is None else whole_number("draws", draws, least=10)
    )
