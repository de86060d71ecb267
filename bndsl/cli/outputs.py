"""The commands that write a file: `learn`, `sample`, `predict` and `convert`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bndsl.api.model import load
from bndsl.api.run import Run
from bndsl.cli.arguments import table_options
from bndsl.cli.common import guard_output, performed, print_json, start
from bndsl.data.datasets import DataSource
from bndsl.formats.catalogue import foreign_format
from bndsl.formats.writing import require_model_format
from bndsl.render.blocks import Text
from bndsl.render.progress import showing_progress
from bndsl.render.terminal import show
from bndsl.runner.runner import Runner
from bndsl.steps.caveats import Caveats
from bndsl_compiler.check.steps import check_evidence
from bndsl_compiler.ir.network import Role
from bndsl_compiler.ir.steps import DataStep, InferStep, LearnOptions, LearnStep, RandomStep, SimulateStep, SolveStep
from bndsl_grammar.parser import parse_evidence
from bndsl_grammar.spans import Source


def learn(arguments: Namespace) -> None:
    if arguments.output:
        require_model_format(arguments.output)
    runner = start(arguments)
    steps = [step for step in runner.preparation() if not isinstance(step, SolveStep | InferStep)]
    if not any(isinstance(step, LearnStep) for step in steps):
        steps = [s for s in runner.written if isinstance(s, DataStep | RandomStep | SimulateStep)]
        steps.append(LearnStep(LearnOptions(reml=runner.model.program.reml)))
    while not isinstance(steps[-1], LearnStep):
        steps.pop()
    if arguments.reml:
        steps = [replace(s, options=replace(s.options, reml=True)) if isinstance(s, LearnStep) else s for s in steps]
    runner.require_table_used(steps)
    outcomes = performed(runner, steps)
    if arguments.output:
        runner.model.save(arguments.output)
    if arguments.json:
        print_json(Run(runner.model, outcomes, seed=runner.seed).to_dict())
        return
    for outcome in outcomes:
        show(outcome.blocks())
    show([Text(f"Wrote {arguments.output}." if arguments.output else "To keep the fit, give `-o FILE`.", "quiet")])


def sample(arguments: Namespace) -> None:
    from bndsl.data.tables.writing import rows_to_frame, table_format, write_table
    from bndsl.steps.simulate import draw_rows

    runner = start(arguments)
    network = runner.model.network
    table_format(arguments.output or "-.csv")
    length = arguments.length or network.horizon or 0
    evidence = (
        check_evidence(parse_evidence(Source("<given>", arguments.given)), network, length) if arguments.given else ()
    )
    has_inputs = any(v.role is Role.INPUT and not v.auxiliary for v in network.variables.values())
    earlier, step = (
        runner.preparation(wants_data=has_inputs or bool(network.groups)),
        SimulateStep(arguments.n, evidence, length),
    )
    runner.require_table_used([*earlier, step])
    performed(runner, earlier)
    with showing_progress():
        rows = draw_rows(runner.model, step, np.random.default_rng(arguments.seed), runner.inputs)
    options = runner.model.program.reading
    write_table(rows_to_frame(rows, network, options), arguments.output, options)
    _print_notes(Caveats(runner.model, rows=rows).sentences)


def predict(arguments: Namespace) -> None:
    from bndsl.data.tables.writing import table_format, write_batches
    from bndsl.steps.predict import predict as predict_rows

    table_format(arguments.output or "-.csv")
    model = load(arguments.model)
    guard_output(arguments, model)
    runner = Runner(model, seed=arguments.seed, scheduler=arguments.scheduler)
    performed(runner, runner.preparation())
    source = DataSource.chosen(runner.model, arguments.table, table_options(arguments), runner.cluster)
    names = [
        name.strip()
        for text in arguments.target or ()
        for name in ([text] if text in runner.model.variables else text.split(","))
    ]
    write = partial(write_batches, path=arguments.output)
    with showing_progress():
        prediction = predict_rows(runner.model, source, names or None, write, arguments.keep_observed)
    _print_notes(prediction.notes)


def convert(arguments: Namespace) -> None:
    require_model_format(arguments.output)
    model = load(arguments.model)
    guard_output(arguments, model)
    if not foreign_format(arguments.output):  # a `.bn` file keeps its steps, and a picture shows no values
        model.save(arguments.output)
        return
    runner = Runner(model)
    performed(runner, [step for step in runner.preparation() if not isinstance(step, SolveStep)])
    runner.model.save(arguments.output)
    _print_notes(Caveats(runner.model).sentences)


def _print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)
