"""`python -m vggkernels`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vggkernels.bench import command
from vggkernels.bench.command import exit_status, say
from vggkernels.bench.errors import StudyError
from vggkernels.bench.inputs import options
from vggkernels.bench.inputs.machine_file import add_machine_option, find_machine
from vggkernels.bench.layers import Workload, cases, channels_last
from vggkernels.bench.measuring import hardware
from vggkernels.bench.measuring.trials import measure_trials
from vggkernels.bench.model import predictions
from vggkernels.bench.networks import network, network_table
from vggkernels.bench.outputs import table, text
from vggkernels.bench.outputs.destination import PICTURE, Content, Kind, Output, require_outputs
from vggkernels.bench.records import Report, write_report
from vggkernels.planner.limits import MAX_COUNT
from vggkernels.planner.machine import H100, Machine
from vggkernels.study.ladder import Ladders, ladder, ladder_table, measured_ladders, modelled_ladders


def main(arguments: Sequence[str] | None = None) -> int:
    def dispatch() -> int:
        flags = _parser().parse_args(arguments)
        status: int = flags.command(flags)
        return status

    return exit_status(dispatch)


def _parser() -> options.Parser:
    parser = options.Parser(prog="python -m vggkernels", description="Convolution and linear kernels for VGG's layers.")
    commands = parser.add_subparsers(required=True, metavar="{run,ladder,model,network}")

    def add(name: str, action: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(command=action)
        for kind in ("json", "csv"):
            subparser.add_argument(f"--{kind}", type=Path, metavar="FILE", help="also write the results to this file")
        return subparser

    run = add("run", _run, "check and time the study's kernel, ours and the vendor's")
    options.add_case_options(run, batches="1", layouts="NHWC", own_layers=True)
    options.add_launch_options(run)

    steps = add("ladder", _ladder, "check and time each step from the study's kernel to ours")
    options.add_workload_options(steps, batches="1")
    options.add_seed_option(steps)
    add_machine_option(steps, "the GPU at hand, or h100; naming one runs nothing")
    steps.add_argument("--plot", type=Path, metavar="FILE", help="also draw the ladder, in the format of the suffix")

    model = add("model", _model, "predict traffic, time and bottleneck, and search for tiles, without a GPU")
    options.add_workload_options(model, batches="1", own_layers=True)
    options.add_format_options(model, precisions="fp16", layouts="NHWC")
    add_machine_option(model, "h100")
    model.add_argument("--top", type=options.whole_number, default=1, metavar="N", help="keep each search's N best")
    options.add_launch_options(model)

    whole = add("network", _network, "check and time a whole network: eager, compiled and accelerated")
    network.add_options(whole)
    return parser


def _require_outputs(flags: argparse.Namespace, kind: Kind, gpu: bool, *others: Output) -> None:
    outputs = [(flags.json, Content(kind, gpu)), (flags.csv, Content(kind, gpu, csv=True)), *others]
    source = Path(flags.machine) if getattr(flags, "machine", None) else None
    require_outputs(outputs, inputs=[flags.layers, source])


def _report_writers(report: Report, flags: argparse.Namespace) -> list[command.Writer]:
    return [
        (flags.json, partial(write_report, report)),
        (flags.csv, partial(text.write_spreadsheet, table.sheet_rows(report))),
    ]


def _prediction_writers(
    rows: Sequence[predictions.Modelled], target: Machine, flags: argparse.Namespace
) -> list[command.Writer]:
    cells = [predictions.sheet_row(row, target) for row in rows]
    return [
        (flags.json, partial(predictions.PREDICTIONS.write, predictions.Predictions(target, cells))),
        (flags.csv, partial(text.write_spreadsheet, cells)),
    ]


def _run(flags: argparse.Namespace) -> int:
    request = replace(command.request_from(flags), launch=options.launch_from(flags))
    _require_outputs(flags, Kind.RUN, request.on_gpu)
    report = command.measure_aloud(request)
    return command.deliver(table.terminal_table(report), _report_writers(report, flags), command.mismatches_of(report))


def _workloads_to_model(flags: argparse.Namespace) -> list[Workload]:
    if max(flags.batch) > MAX_COUNT:
        raise StudyError(f"a batch must be at most {MAX_COUNT}")
    return options.workloads_from(flags, say)


def _ladder(flags: argparse.Namespace) -> int:
    workloads, device = _workloads_to_model(flags), hardware.device()
    measuring = device.type == "cuda" and not flags.machine
    target = hardware.card(device) if measuring else find_machine(flags.machine or "h100")
    _require_outputs(flags, Kind.TRIALS if measuring else Kind.PREDICTIONS, measuring, (flags.plot, PICTURE))
    trials = [trial for layer, batch in workloads for trial in ladder(layer, batch, target)]
    if measuring:
        for trial in trials:
            hardware.require_memory(trial.case, device)
        report = measure_trials(trials, target, flags.seed, device, say)
        ladders, note = measured_ladders(report), f"Measured: {report.environment}."
        writers, mismatches = _report_writers(report, flags), command.mismatches_of(report)
    else:
        if not flags.machine:
            say(f"No GPU: {hardware.why_no_gpu()}. Showing the model's ladder.")
        ladders = modelled_ladders(trials, target)
        note = f"Modelled for the {text.printable(target.name)}; nothing was run."
        rows = [
            predictions.Modelled(
                trial.case, trial.step, trial.kernel, predictions.estimate(trial.kernel, trial.case, target)
            )
            for trial in trials
            if trial.kernel
        ]
        writers, mismatches = _prediction_writers(rows, target, flags), []
    lines = [note]
    for (layer, batch), rungs in ladders.items():
        lines += ["", f"{layer}, batch {batch}", *text.columns(ladder_table(rungs), text_columns=4)]
    return command.deliver("\n".join(lines), [*writers, (flags.plot, partial(_draw, ladders, note))], mismatches)


def _draw(ladders: Ladders, note: str, path: Path) -> None:
    from vggkernels.study import (
        figures,  # matplotlib takes a second to load
        ladder_plot,
    )

    figures.save(ladder_plot.ladder_chart(ladders, "The optimisation ladder", note), path)


def _model(flags: argparse.Namespace) -> int:
    if flags.top < 1:
        raise StudyError(f"--top must be at least 1, not {flags.top}")
    target, launch = find_machine(flags.machine) if flags.machine else H100, options.launch_from(flags)
    workloads, rows = _workloads_to_model(flags), list[predictions.Modelled]()
    _require_outputs(flags, Kind.PREDICTIONS, gpu=False)
    for layer, batch in workloads:
        rows += predictions.study_rows(channels_last(layer, batch), launch, target, flags.top)
        for case in cases(layer, batch, flags.precision, flags.layout):
            rows += predictions.our_rows(case, target, flags.top)
    return command.deliver(predictions.terminal_text(rows, target), _prediction_writers(rows, target, flags))


def _network(flags: argparse.Namespace) -> int:
    request = network.request_from(flags)
    _require_outputs(flags, Kind.NETWORK, gpu=hardware.device().type == "cuda")
    result = network.measure(request, say)
    writers = [
        (flags.json, partial(network.NETWORK.write, result)),
        (flags.csv, partial(text.write_spreadsheet, network_table.sheet_rows(result))),
    ]
    mismatch = f"the accelerated network's error is over {network.ERROR_FACTOR} times eager PyTorch's"
    return command.deliver(network_table.terminal_text(result), writers, [] if result.agrees else [mismatch])
