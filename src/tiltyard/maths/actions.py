"""The constants of ML-Agents' action heads."""

import math

ACTION_CLIP = 3.0  # an unsquashed action is clipped to this, then divided by it
LOG_SIGMA_MIN, LOG_SIGMA_MAX = -20.0, 2.0  # for a squashed action only
FORBIDDEN_LOGIT = -1e8
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
