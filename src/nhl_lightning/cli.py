"""The `nhl-lightning` command."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from nhl_lightning.experiments.reproduce.registry import REPRODUCTIONS, reproduce
from nhl_lightning.experiments.reproduce.report import describe, result_files
from nhl_lightning.panels.report import report_files, write_files
from nhl_lightning.results.diagnosis import diagnosis_of
from nhl_lightning.tracker.checkpoints import saved_results

_NAMES = {**REPRODUCTIONS, "all": "each of the above"}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. A claim that does not hold is a finding, so the exit status stays 0."""
    parser = _parser()
    options = parser.parse_args(arguments)
    options.run(parser, options)


def _report(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    try:
        results = saved_results(options.checkpoint, options.name)
    except OSError as error:
        _refuse(parser, f"cannot read '{options.checkpoint}': {error.strerror}.")
    except ValueError as error:
        _refuse(parser, str(error))
    try:
        files = report_files(results)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        _refuse(parser, f"the state in '{options.checkpoint}' is damaged: {error!r}.")
    with _writing(parser, options.out) as folder:
        paths = write_files(files, folder)
    if diagnosis := diagnosis_of(results):
        print(f"{diagnosis}\n")
    print("\n".join(f"wrote {path}" for path in paths))


def _reproduce(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    quick = options.quick
    # Fail now rather than after minutes of work.
    with _writing(parser, options.out) as folder:
        TemporaryFile(dir=folder).close()
    for name in REPRODUCTIONS if options.name == "all" else [options.name]:
        print(f"{name}{' (quick)' if quick else ''}: {REPRODUCTIONS[name]}", flush=True)
        result = reproduce(name, quick=quick, seeds=options.seeds)
        print(describe(result.claims))
        with _writing(parser, folder):
            picture, record = write_files(result_files(result, name, quick=quick), folder)
        print(f"  wrote {picture} and {record}\n", flush=True)


@contextmanager
def _writing(parser: argparse.ArgumentParser, path: Path) -> Iterator[Path]:
    folder = path.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        _refuse(
            parser, f"cannot write into '{folder}': {error.strerror}. Pass another --out folder."
        )


def _refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
    parser.exit(2, f"{parser.prog}: error: {' '.join(message.splitlines())}\n")


def _parser() -> argparse.ArgumentParser:
    names = "names:\n" + "\n".join(f"  {name:<18}{about}" for name, about in _NAMES.items())
    parser = argparse.ArgumentParser(
        prog="nhl-lightning",
        description="Report on a checkpoint, or reproduce the results of 'Neural Hilbert Ladders'.",
        epilog=names,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser(
        "report",
        help="write the curves, figures and summary that a checkpoint holds",
        description="Write report.html, history.csv, summary.md and the figures, without a model.",
    )
    report.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a checkpoint, a run's folder, or a tracker's saved state",
    )
    report.add_argument("--name", help="the monitor's, if the checkpoint holds several")
    command = commands.add_parser(
        "reproduce",
        help="run the experiment NAME and judge the paper's claims",
        description="Write NAME.png and NAME.json, and print whether each claim held.",
        epilog=names,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_argument("name", metavar="NAME", type=_spelled, choices=_NAMES, help="see below")
    command.add_argument("--quick", action="store_true", help="smaller sizes, for a first look")
    command.add_argument("--seeds", metavar="N", type=_count, help="how many to run")
    for each, run in ((report, _report), (command, _reproduce)):
        each.set_defaults(run=run)
        each.add_argument(
            "--out", metavar="DIR", type=Path, default=Path("results"), help="default: %(default)s"
        )
    return parser


def _spelled(name: str) -> str:
    return name.lower().replace("_", "-")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number of at least 1")
    return int(text)
