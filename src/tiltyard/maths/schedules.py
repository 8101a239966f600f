"""Values that change with the step. The final values are those of ML-Agents."""

from tiltyard.settings.hyperparameters import Schedule

FINAL_LEARNING_RATE = 1e-10
FINAL_EPSILON = 0.1
FINAL_BETA = 1e-5


def scheduled(schedule: Schedule, first: float, final: float, progress: float) -> float:
    """`progress` is step / max_steps."""
    if schedule is Schedule.CONSTANT:
        return first
    return final + (first - final) * (1 - min(progress, 1.0))
