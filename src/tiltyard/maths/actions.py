"""How ML-Agents scales and codes actions."""

import math

import numpy as np

from tiltyard.specs import ActionSpec, Array

ACTION_CLIP = 3.0  # an unsquashed action is clipped to this, then divided by it
LOG_SIGMA_MIN, LOG_SIGMA_MAX = -20.0, 2.0  # for a squashed action only
FORBIDDEN_LOGIT = -1e8
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def flat_actions(continuous: Array, discrete: Array, actions: ActionSpec) -> Array:
    """As a network's input: the continuous values, then a one-hot code for each branch."""
    flat = np.zeros((len(continuous), actions.continuous + actions.choices), np.float32)
    flat[:, : actions.continuous] = continuous
    np.put_along_axis(flat, discrete + (actions.continuous + actions.branch_edges[:-1]), 1, axis=1)
    return flat
