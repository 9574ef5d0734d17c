"""The `nhl-lightning` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile

from nhl_lightning.experiments.reproduce.registry import REPRODUCTIONS, reproduce
from nhl_lightning.experiments.reproduce.report import describe, save

_NAMES = {**REPRODUCTIONS, "all": "each of the above"}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. A claim that does not hold is a finding, so the exit status stays 0."""
    parser = _parser()
    options = parser.parse_args(arguments)
    folder = options.out.expanduser()
    try:
        # Fail now rather than after minutes of work.
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        parser.error(f"cannot write into '{folder}': {error.strerror}. Pass another --out folder.")
    for name in REPRODUCTIONS if options.name == "all" else [options.name]:
        _run(name, folder, options.quick)


def _run(name: str, folder: Path, quick: bool) -> None:
    print(f"{name}{' (quick)' if quick else ''}: {REPRODUCTIONS[name]}", flush=True)
    result = reproduce(name, quick=quick)
    picture, record = save(result, name, folder, quick=quick)
    print(f"{describe(result.claims)}\n  wrote {picture} and {record}\n", flush=True)


def _parser() -> argparse.ArgumentParser:
    names = "names:\n" + "\n".join(f"  {name:<18}{about}" for name, about in _NAMES.items())
    parser = argparse.ArgumentParser(
        prog="nhl-lightning",
        description="Reproduce the results of 'Neural Hilbert Ladders' (Chen, 2024).",
        epilog=names,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "reproduce",
        help="run the experiment NAME and judge the paper's claims",
        description="Write NAME.png and NAME.json, and print whether each claim held.",
        epilog=names,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_argument("name", metavar="NAME", type=_spelled, choices=_NAMES, help="see below")
    command.add_argument("--quick", action="store_true", help="smaller sizes, for a first look")
    command.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("results"), help="default: %(default)s"
    )
    return parser


def _spelled(name: str) -> str:
    return name.lower().replace("_", "-")
