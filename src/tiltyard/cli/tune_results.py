"""What `tiltyard tune` prints and writes when it ends, for whatever reason."""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial

from tiltyard.cli.main import show
from tiltyard.cli.tables import aligned
from tiltyard.errors import CheckpointError
from tiltyard.files import attempt_each
from tiltyard.tuning.folder import PICTURE, TABLE, StudyFolder
from tiltyard.tuning.importance import importances
from tiltyard.tuning.picture import save_picture
from tiltyard.tuning.record import LEADERS, State, StudyRecord
from tiltyard.tuning.report import label, score_in_words, shown, write_best, write_table


def conclude(folder: StudyFolder, record: StudyRecord) -> None:
    counts = Counter(trial.state for trial in record.ended)
    show(f"Trials: {', '.join(f'{counts[state]} {state}' for state in State if counts[state])}.")
    shares = importances(record)
    if record.best:
        show("\n  ".join(["", *aligned(_leaders(record, shares))]) + f"\n\n{_meaning(record)}")
    writes = [partial(write, folder, record) for write in (write_best, write_table)]
    try:
        attempt_each([*writes, partial(save_picture, folder, record, shares)])
    except CheckpointError as error:  # Excel locks a table that it shows
        logging.getLogger(__name__).warning("%s Then --resume writes it.", error)
    else:
        show(f"All trials are in {folder.path / TABLE}, and drawn in {folder.path / PICTURE}.")


def _leaders(record: StudyRecord, shares: Mapping[str, float]) -> list[list[str]]:
    """Side by side, with the user's own config."""
    trials = [trial for trial in record.ranking if trial.state is State.FINISHED][:LEADERS]
    trials += [own for own in record.trials[:1] if own not in trials]
    names = (f"Trial {trial.number}" + " (yours)" * (not trial.number) for trial in trials)
    rows = [
        ["", *names, "Importance" * bool(shares)],
        ["On fresh seeds", *(score_in_words(record, t.fresh_score) for t in trials), ""],
        ["In the search", *(score_in_words(record, t.score) for t in trials), ""],
    ]
    for name in shares or [each.name for each in record.space]:
        share = f"{shares[name]:.0%}" if shares else ""
        rows.append([label(name), *(shown(trial.values[name]) for trial in trials), share])
    return rows


def _meaning(record: StudyRecord) -> str:
    if not record.plays_matches:
        return "A score is the mean return in the last fifth of a trial's steps."
    opponent = record.opponent or f"trial {record.search_opponent}"
    if not record.opponent and record.rerun_opponent is not None:
        opponent += f" in the search, and against trial {record.rerun_opponent} on fresh seeds"
    return f"A score is the share of the points against {opponent}."
