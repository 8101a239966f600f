"""Advantages over linked rows, in which a row's successor always stands after it."""

import numpy as np

from tiltyard.maths.jit import kernel
from tiltyard.specs import Array


@kernel
def v_trace(
    rewards: Array,  # [N, signals]
    values: Array,  # [N, signals]
    importance: Array,  # [N] min(1, the action's present probability / that when it was taken)
    successor: Array,  # [N] the row to bootstrap from, or -1 for none
    closes: Array,  # [N] bool: the last step of a trajectory
    discounts: Array,  # [N, signals]
    lambd: float,
) -> Array:
    """Each V-trace target (Espeholt et al. 2018, remarks 1 and 2) less its value: [N, signals].

    With an importance of 1 this is the generalised advantage (Schulman et al. 2016, eq. 16).
    """
    advantages = np.empty_like(values)
    for row in range(len(values) - 1, -1, -1):
        following = successor[row]
        for signal in range(values.shape[1]):
            future = 0.0
            if following >= 0:
                future = values[following, signal]
                if not closes[row]:
                    future += lambd * advantages[following, signal]
            target = rewards[row, signal] + discounts[row, signal] * future
            advantages[row, signal] = importance[row] * (target - values[row, signal])
    return advantages
