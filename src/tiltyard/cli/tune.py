"""`tiltyard tune`."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path

from tiltyard.cli.flags import parse, positive_int
from tiltyard.cli.main import show
from tiltyard.errors import TrainingError
from tiltyard.metrics.console import configure_logging
from tiltyard.plugins import require_installed


def run(words: Sequence[str]) -> None:
    typed = parse("tune", words, _add_flags)
    require_installed("optuna", "optuna", "tiltyard tune")
    configure_logging("debug" in typed.overrides)

    from tiltyard.launch.signals import StopRequest
    from tiltyard.tuning.folder import BEST, StudyFolder
    from tiltyard.tuning.plan import StudyOptions, open_record, study_settings

    settings = study_settings(typed.config, typed.overrides)
    configure_logging(settings.debug)
    options = StudyOptions(*(getattr(typed, each.name) for each in fields(StudyOptions)))
    with StudyFolder(settings.checkpoint_settings.run_folder) as folder:
        record = open_record(folder, settings, options)

        # These are slow to import, so mistakes are reported before them.
        from tiltyard.cli.tune_results import conclude
        from tiltyard.tuning.study import run_study

        with StopRequest() as should_stop:
            try:
                run_study(folder, record, typed.jobs, should_stop)
            finally:
                if record.ended:
                    conclude(folder, record)
    if should_stop():
        show("The study was stopped. Add --resume to continue it.")
    elif not record.best:
        raise TrainingError("No trial finished, so there is no best config. Each says why above.")
    else:
        show(f'Train with the best settings: tiltyard train "{folder.path / BEST}" --run-id NAME')


def _add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the study").add_argument
    count = partial(add, type=positive_int, metavar="N")
    count("--trials", help="Sets of values to try, in all. Default: 20.")
    count("--jobs", help="Trials at the same time. Default: 1, or on Ray as many as fit.")
    add(
        "--reruns",
        type=_count,
        metavar="N",
        help="Fresh seeds for each of the three best trials. Default: 3.",
    )
    add(
        "--no-pruning",
        dest="prunes",
        action="store_const",
        const=False,
        help="Let poor trials run to their end.",
    )
    add("--behavior", metavar="NAME", help="Tune and judge only this behaviour.")
    add(
        "--opponent",
        type=Path,
        metavar="MODEL",
        help="Judge trials by a match against it. Default under self-play: the first trial.",
    )
    count("--games", help="Games in each match. Default: 100.")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"give a whole number of 0 or more, not {text!r}")
    return int(text)
