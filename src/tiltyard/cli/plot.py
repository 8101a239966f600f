"""`tiltyard plot`."""

from collections.abc import Sequence
from pathlib import Path

from tiltyard.cli.main import parser_of, show, warn_on_stderr
from tiltyard.files import unused


def run(words: Sequence[str]) -> None:
    parser = parser_of("plot")
    parser.epilog = "Runs named ID-0, ID-1 and so on are drawn as one mean, if their configs agree."
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="A run folder, or a folder of runs.")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="A .png, .svg or .pdf. Default: curves.png, with a number if that exists.",
    )
    add(
        "--tag",
        action="append",
        default=[],
        help="A statistic to draw in place of the rewards, or a part of its name. May be repeated.",
    )
    add("--debug", action="store_true", help="Show tracebacks.")
    typed = parser.parse_args(words)
    warn_on_stderr(typed.debug)

    from tiltyard.evaluation.plot import gather_curves, save_figure

    output = typed.output.expanduser() if typed.output else unused(Path("curves.png"))
    save_figure(gather_curves([run.expanduser() for run in typed.runs], typed.tag), output)
    show(f"Wrote {output}.")
