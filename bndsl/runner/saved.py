"""Saved or hand-worked results: reads them, and pairs each with the step of the model that it answers."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bndsl.core.files import PathLike, require_regular_file
from bndsl.render.blocks import Block
from bndsl.runner.comparison import given_blocks
from bndsl.runner.outcomes import Outcome, success_entries
from bndsl.runner.registry import entry_of
from bndsl.runner.runner import Runner
from bndsl.runner.state import RunState
from bndsl.steps.result import Result
from bndsl.verification.answer import Answer, MalformedAnswer
from bndsl.verification.checks import CHECKED, NO_RESULTS
from bndsl.verification.problem import Problem
from bndsl.verification.record import Sampling, Status, UncheckedPart, Verdict
from bndsl_compiler.ir.limits import require_memory
from bndsl_compiler.ir.network import Network
from bndsl_compiler.ir.parts import converted, split
from bndsl_compiler.ir.steps import Step
from bndsl_grammar.diagnostics import Error, counted, error, listing

_BYTES_PER_CHARACTER = 8  # of JSON, once it is Python's lists and numbers
_SHAPE = 'Results look like `{"steps": [{"step": "query", "exact": …}]}`, as `bndsl run --json` prints them.'


@dataclass(frozen=True)
class SavedResults:
    name: str  # for messages
    entries: Sequence[Mapping[str, Any]]
    seed: int | None  # of the run, from which its simulated rows and its folds follow
    question: str | None  # if they come from `bndsl query`
    success: Sequence[Mapping[str, Any]] = ()  # the states that they take a `Bernoulli` to count

    @classmethod
    def read(cls, source: PathLike | Mapping[str, Any]) -> SavedResults:
        name, document = ("<results>", source) if isinstance(source, Mapping) else (str(source), _parsed(source))
        entries = document.get("steps") if isinstance(document, Mapping) else None
        if not isinstance(entries, list) or not entries:
            raise error("there is no list of `steps` to verify", hint=_SHAPE, place=name)
        for position, entry in enumerate(entries, 1):
            if not isinstance(entry, Mapping) or not isinstance(entry.get("step"), str):
                raise error(f"entry {position} of `steps` does not name its `step`", hint=_SHAPE, place=name)
        seed, question = document.get("seed"), document.get("question")
        if seed is not None and (type(seed) is not int or seed < 0):
            raise error("`seed` must be a whole number, 0 or more", place=name)
        if not isinstance(question, str | None):
            raise error('`question` must be text, such as "A | B = b"', place=name)
        success = document.get("success") or []
        if not isinstance(success, list) or not all(isinstance(item, Mapping) for item in success):
            raise error("`success` must be a list of objects, each with a `variable` and its `state`", place=name)
        return cls(name, entries, seed, question, success)

    def outcomes(self, runner: Runner[Any]) -> Iterator[Outcome]:
        """Yield each entry as the outcome of its step, not yet verified.

        Later steps see the parameters or the policy of an entry. Where `learn` or `solve` has none, it is performed.
        """
        steps = runner.steps if self.question is None else runner.steps_for(self.question)
        runner.require_table_used(steps)
        self._require_same_success(runner.model.network)
        if self.question is not None:
            self._require_no_other_line(steps, runner.steps)
        entries = self._by_position(steps)
        needed = [i for i in range(max(entries) + 1) if i in entries or entry_of(steps[i]).writes != "nothing"]
        earlier: list[SavedResult] = []

        def take(entry: Mapping[str, Any], step: Step, state: RunState[Any]) -> Result:
            data = state.required_data() if entry_of(step).reads == "table" else state.data
            result = SavedResult(Problem(state.model_for(step), step, data, state.seed), entry, self.name, [*earlier])
            if restore := entry_of(step).restore:
                earlier.append(result)
                try:
                    answer = Answer(converted(entry, split, result.problem.model.network))
                    state.model, state.before_random = restore(result.problem, answer), None
                    if step.keyword == "infer":  # its check and the later ones then share their chains
                        result.posed = replace(result.posed, offered=state.model.posterior.draws)
                except Error as failure:  # its own check says what is wrong with it
                    result.unusable = failure.diagnostics[0].message
            return result

        given = {place: partial(take, entries[i]) for place, i in enumerate(needed) if i in entries}
        performed = runner.perform([steps[i] for i in needed], given)
        return (replace(outcome, saved=True) for outcome in performed if isinstance(outcome.result, SavedResult))

    def _require_same_success(self, network: Network) -> None:
        own = [(item["variable"], item["state"]) for item in success_entries(network)]
        for name, state in ((item.get("variable"), item.get("state")) for item in self.success):
            if (name, state) not in own:
                states = listing(dict.fromkeys(s for variable, s in own if variable == name)) or "no state"
                message = (
                    f"`success` says that `{name}` counts `{state}` as success, but in the model it counts {states}"
                )
                raise error(message, hint="Are these the results of another model?", place=self.name)

    def _require_no_other_line(self, asked: Sequence[Step], written: Sequence[Step]) -> None:
        """Refuse an entry that names a step of the model which the `question` replaces."""
        kept, every = ([(s.keyword, s.span.line) for s in steps if s.span] for steps in (asked, written))
        for keyword, line in ((entry["step"], entry.get("line")) for entry in self.entries):
            if (keyword, line) in every and (keyword, line) not in kept:
                message = f"an entry answers the `{keyword}` on line {line}, but the file has a `question` of its own"
                raise error(message, hint="Remove the `question` or the `line`.", place=self.name)

    def _by_position(self, steps: Sequence[Step]) -> dict[int, Mapping[str, Any]]:
        """Pair each entry with a step of its keyword: by line or, where the lines do not fit, in order."""
        paired: dict[int, Mapping[str, Any]] = {}
        for keyword in dict.fromkeys(entry["step"] for entry in self.entries):
            entries = [entry for entry in self.entries if entry["step"] == keyword]
            positions = [i for i, step in enumerate(steps) if step.keyword == keyword and keyword in CHECKED]
            lines = {i: span.line for i in positions if (span := steps[i].span)}
            by_line = {i: entry for entry in entries for i in lines if lines[i] == entry.get("line")}
            if len(by_line) == len(entries) == len(set(map(lines.get, by_line))):
                paired |= by_line
            elif len(positions) == len(entries):
                paired |= zip(positions, entries, strict=True)
            else:
                found = f"{counted(len(entries), 'result')} of `{keyword}`"
                hint = "Are these the results of another model?"
                if len(entries) < len(lines):
                    choices = listing(map(str, lines.values()), "or")
                    hint = f"Give each its `line` in the model: {choices}."
                    if stray := [e["line"] for e in entries if e.get("line") not in (None, *lines.values())]:
                        message = f"the model has no `{keyword}` on line {json.dumps(stray[0], default=str)}"
                        raise error(message, hint=f"The `line` must be {choices}.", place=self.name)
                message = f"there {'is' if len(entries) == 1 else 'are'} {found}, and the model has"
                raise error(f"{message} {counted(len(positions), 'such step')}", hint=hint, place=self.name)
        return paired


@dataclass(eq=False, repr=False)
class SavedResult(Result):
    """A result that is known only as its JSON entry."""

    posed: Problem
    saved: Mapping[str, Any]
    source: str
    earlier: Sequence[SavedResult]  # those that gave the model its values or its policy
    unusable: str = ""  # why later steps cannot start from this one
    disagrees: bool = False

    def __post_init__(self) -> None:
        self.keyword = self.posed.step.keyword

    @property
    def problem(self) -> Problem:
        return self.posed

    def entry(self) -> dict[str, Any]:
        return {key: value for key, value in self.saved.items() if key not in NO_RESULTS}

    def own_notes(self) -> list[str]:
        saved = self.saved.get("notes")
        return [note for note in saved if isinstance(note, str)] if isinstance(saved, list) else []

    def blocks(self, verdict: Verdict | None = None) -> list[Block]:
        return given_blocks(verdict) if verdict else []

    def columns(self) -> Mapping[str, Any]:
        raise error("a saved result has no frame", hint="`to_dict()` gives it as it was saved.")

    def run_sampler(self, sampling: Sampling) -> Verdict:
        if not self.entry():
            return Verdict(None, "the entry holds no result")
        if faulty := next((result for result in self.earlier if result.unusable), None):
            return self._not_compared(f"the result of `{faulty.keyword}` cannot be used: {faulty.unusable}")
        try:
            verdict = super().run_sampler(sampling)
        except MalformedAnswer as failure:
            message = f"in the result of `{self.keyword}`, {failure.diagnostics[0].message}"
            raise error(message, place=self.source) from None
        except Error:
            if faulty := next((result for result in self.earlier if result.disagrees), None):
                return self._not_compared(f"it rests on the result of `{faulty.keyword}`, which is wrong")
            raise
        self.disagrees = verdict.status is Status.DISAGREE
        if verdict.status is None and not verdict.unchecked:  # it has no numbers, but may have states or actions
            given = (key for key, value in self.entry().items() if value is not None)
            return replace(verdict, unchecked=tuple(UncheckedPart(key, verdict.reason) for key in given))
        return verdict

    def _not_compared(self, reason: str) -> Verdict:
        return Verdict(None, reason, unchecked=Answer(self.entry()).left_unchecked(reason))


def _parsed(path: PathLike) -> Any:
    file = require_regular_file(path)
    require_memory(_BYTES_PER_CHARACTER * file.stat().st_size, f"reading `{path}`")
    try:
        return json.loads(file.read_bytes(), object_pairs_hook=_without_repeated_keys)
    except json.JSONDecodeError as cause:
        place = f"{path}:{cause.lineno}:{cause.colno}"
        raise error(f"this is not JSON: {cause.msg}", hint=_SHAPE, place=place) from None
    except (ValueError, RecursionError) as cause:
        raise error(f"cannot read this as JSON: {cause}", hint=_SHAPE, place=str(path)) from None


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key that stands twice, since its first value would pass unchecked."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key `{Counter(key for key, _ in pairs).most_common(1)[0][0]}` stands twice")
    return found
