"""The `ganinverse` command. Heavy imports wait until a command needs them."""

import argparse
import math
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .runtime.files import WriteError, prepare_directory, write_atomically
from .version import __version__

if TYPE_CHECKING:
    from .posterior.diagnostics import Diagnostics

type CommandHandler = Callable[[argparse.Namespace], int]

BAD_INPUT = 2
NOT_CONVERGED = 3
UNTRUSTED = 4
WRITE_FAILED = 5
INTERRUPTED = 130
TERMINATED = 143
STAGE_COMMANDS = {
    "run": "run all stages: train, sample and report",
    "train": "train the prior, or the amortized sampler",
    "sample": "draw the posterior of the measurement",
    "calibrate": "check the error bars on held-out examples",
    "report": "write the report, with a calibration if one is finished",
}
EXIT_STATUS_HELP = (
    f"Exit status: 0 all checks passed, {BAD_INPUT} bad input, {NOT_CONVERGED} not converged, "
    f"{UNTRUSTED} another check failed, {WRITE_FAILED} a write failed, "
    f"{INTERRUPTED} interrupted, {TERMINATED} terminated."
)


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds the stack as Ctrl-C does, and so releases the lock."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), _raise_on_sigterm():
            warnings.showwarning = _print_warning
            return arguments.handler(arguments)
    except (ValueError, OSError) as error:
        if write_error := _find_write_error(error):
            print(f"ganinverse: {write_error}", file=sys.stderr)
            return WRITE_FAILED
        print(f"ganinverse: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", [])
        if not notes and arguments.command in STAGE_COMMANDS:
            notes = ["The same command goes on from here."]
        print("ganinverse: interrupted.", *notes, file=sys.stderr)
        return TERMINATED if isinstance(interrupt, _Terminated) else INTERRUPTED


def _find_write_error(error: BaseException | None) -> WriteError | None:
    """The outermost `WriteError` among the causes, since a `ConfigError` may wrap it."""
    while error is not None and not isinstance(error, WriteError):
        error = error.__cause__
    return error


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    process_id = os.getpid()

    def handle_sigterm(*_: object) -> None:
        if os.getpid() != process_id:  # A simulator's forked worker inherits this handler.
            os._exit(TERMINATED)
        raise _Terminated

    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ganinverse",
        description="Bayesian inverse problems in physics, with learned priors.",
        epilog=EXIT_STATUS_HELP,
    )
    parser.add_argument("--version", action="version", version=f"ganinverse {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(
        name: str, summary: str, handler: CommandHandler, overwrite_help: str
    ) -> argparse.ArgumentParser:
        epilog = EXIT_STATUS_HELP if name in STAGE_COMMANDS else None
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        if name != "demo":
            command.add_argument(
                "config", type=Path, nargs="?", default=Path("problem.toml"),
                help="default: %(default)s",
            )  # fmt: skip
        command.add_argument("--overwrite", action="store_true", help=overwrite_help)
        command.set_defaults(handler=handler, command=name)
        return command

    add_command(
        "init", "write a commented config to start from", _run_init, "replace an existing file"
    )
    for name, summary in STAGE_COMMANDS.items():
        command = add_command(
            name, summary, _run_stages, "delete outdated results that a run wrote"
        )
        command.add_argument("--out", type=Path, metavar="DIR", help="in place of the config's out")
    summary = "make a noisy measurement of a known field"
    simulate = add_command("simulate", summary, _run_simulate, "replace an existing file")
    simulate.add_argument(
        "--field", type=Path, required=True, metavar="FILE", help="stored like an example"
    )
    simulate.add_argument("--out", type=Path, required=True, metavar="FILE", help=".csv or .npy")

    summary = "learn from 32x32 inclusions, invert a temperature field and write a report"
    demo = add_command("demo", summary, _run_demo, "replace an existing report")
    demo.add_argument(
        "--out", type=Path, default=Path("ganinverse-demo"), metavar="DIR",
        help="directory for report.html (default: %(default)s)",
    )  # fmt: skip
    demo.add_argument(
        "--minutes", type=float, default=3.5,
        help="time for training and sampling (default: %(default)s)",
    )  # fmt: skip
    demo.add_argument(
        "--route",
        choices=("mcmc", "amortized"),
        default="mcmc",
        help="a learned prior with MCMC, or draws in one network pass (default: %(default)s)",
    )
    demo.add_argument("--seed", type=int, default=0, help="selects the inclusion and the noise")
    demo.add_argument("--device", help="such as cpu or cuda (default: the GPU if there is one)")
    return parser


def _run_init(arguments: argparse.Namespace) -> int:
    path = arguments.config / "problem.toml" if arguments.config.is_dir() else arguments.config
    template = (Path(__file__).parent / "pipeline" / "template.toml").read_bytes()
    with _report_existing_file(path):
        write_atomically(path, template, overwrite=arguments.overwrite)
    # Not with `_log_message`, which imports torch.
    print(f"Wrote {path}. Edit it, and then: ganinverse run {path}")
    return 0


def _run_simulate(arguments: argparse.Namespace) -> int:
    from .pipeline.build import load_config
    from .pipeline.simulation import write_simulated_measurement

    config = load_config(arguments.config, "simulate")
    with _report_existing_file(arguments.out):
        write_simulated_measurement(
            config, arguments.field, arguments.out, overwrite=arguments.overwrite
        )
    _log_message(f"Wrote {arguments.out}")
    return 0


def _run_stages(arguments: argparse.Namespace) -> int:
    from .exports.statistics import merge_calibration
    from .pipeline.build import load_config
    from .pipeline.output_directory import OutputDirectory
    from .pipeline.stages import Pipeline

    _filter_untrusted_warnings()
    command = arguments.command
    config = load_config(arguments.config, command)
    output_path = (arguments.out or config.output_path).expanduser()
    output_directory = OutputDirectory(output_path, arguments.overwrite, _log_message)
    pipeline = Pipeline(config, output_directory)
    should_calibrate = command == "calibrate" or (command == "run" and config.run_calibrates)
    if should_calibrate:
        pipeline.check_can_calibrate()
    exit_statuses = set()
    with output_directory.acquire_lock():
        trained = pipeline.train_method()
        if command == "train":
            return 0
        posteriors = [] if command == "calibrate" else list(pipeline.sample_posteriors(trained))
        calibrated = None
        if command != "sample":
            calibrated = pipeline.calibrate_method(trained, only_if_finished=not should_calibrate)
        calibration = calibrated.value if calibrated else None
        if calibration:
            exit_statuses.add(UNTRUSTED if calibration.too_narrow else 0)
            # Any other verdict is printed among each posterior's warnings, as in its report.
            if not posteriors or (calibration.matches and not calibration.loses_to_baseline):
                _log_message(calibration.verdict)
        for suffix, sampled in posteriors:
            diagnostics = merge_calibration(sampled.value.diagnostics, calibration)
            _log_verdict(diagnostics)
            exit_statuses.add(_get_exit_status(diagnostics))
            if command != "sample":
                _log_message(f"Report: {pipeline.write_report(suffix, sampled, calibrated)}")
    return min(exit_statuses - {0}, default=0)


def _run_demo(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.minutes < math.inf or arguments.seed < 0:
        raise ValueError("--minutes must be above zero, and --seed must not be negative.")
    report_path = arguments.out.expanduser() / "report.html"
    if report_path.exists() and not arguments.overwrite:
        raise FileExistsError(f"{report_path} exists. Choose another --out, or pass --overwrite.")
    prepare_directory(report_path.parent)
    _log_message(f"Training and sampling for up to {arguments.minutes:g} minutes.")

    from .pipeline.demo import run_demo

    _filter_untrusted_warnings()
    posterior = run_demo(
        report_path,
        route=arguments.route,
        minutes=arguments.minutes,
        seed=arguments.seed,
        device=arguments.device,
    )
    _log_verdict(posterior.diagnostics)
    _log_message(f"Report: {report_path}")
    return 0


def _log_message(text: str) -> None:
    """Print once, however many ranks run the command."""
    from .runtime.distributed import get_process_group

    if get_process_group().rank == 0:
        print(text, flush=True)


def _log_verdict(diagnostics: Diagnostics) -> None:
    _log_message("\n- ".join([diagnostics.verdict, *diagnostics.warnings]))


def _get_exit_status(diagnostics: Diagnostics) -> int:
    if diagnostics.trusted:
        return 0
    return UNTRUSTED if diagnostics.converged else NOT_CONVERGED


@contextmanager
def _report_existing_file(path: Path) -> Iterator[None]:
    """Name the option --overwrite, where the library's error names its keyword."""
    try:
        yield
    except FileExistsError as error:
        raise FileExistsError(
            f"{path} exists already. Choose another name, or pass --overwrite to replace it."
        ) from error


def _filter_untrusted_warnings() -> None:
    """`_log_verdict` prints the same information. `main` restores the warning filters."""
    from .posterior.diagnostics import UntrustedWarning

    warnings.simplefilter("ignore", UntrustedWarning)


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)
