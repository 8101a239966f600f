"""Which settings mattered: how much of the trials' order each one explains by itself.

That is the adjusted R squared of a parabola, or of one mean for each choice. In studies of 10 or 20
trials, it finds a planted cause far more often than Optuna's PED-ANOVA does.
"""

import numpy as np

from tiltyard.specs import Array
from tiltyard.tuning.record import StudyRecord, ranks
from tiltyard.tuning.space import Dimension

_FEWEST_TRIALS = 8


def importances(record: StudyRecord) -> dict[str, float]:
    """Each from 0 to 1, the largest first. Empty if the trials do not tell."""
    rank = ranks(map(record.standing, record.ended))
    explained = {}
    for dimension in record.space:
        places = [(dimension.place_of(t.values[dimension.name]), t) for t in record.ended]
        points = [
            (place, rank[record.standing(trial)]) for place, trial in places if place is not None
        ]
        has_enough = len(points) >= _FEWEST_TRIALS
        explained[dimension.name] = _explained(dimension, *np.array(points).T) if has_enough else 0
    order = sorted(explained, key=lambda name: -explained[name])
    return {name: explained[name] for name in order if any(explained.values())}


def _explained(dimension: Dimension, places: Array, results: Array) -> float:
    if dimension.choices:
        terms = np.eye(len(dimension.choices))[places.astype(int)]
    else:
        x = np.log(places) if dimension.log else places
        terms = np.vander((x - x.mean()) / (np.ptp(x) or 1), 3)
    weights, _, used, _ = np.linalg.lstsq(terms, results)
    variance = results.var(ddof=1)
    if not variance or used in (1, len(results)):
        return 0
    left = np.sum((results - terms @ weights) ** 2) / (len(results) - used)
    return max(1 - float(left / variance), 0)
