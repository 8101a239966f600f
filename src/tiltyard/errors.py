"""Failures that a user can mend. Each message gives the cause and the cure."""


class TiltyardError(Exception):
    """Shown as a short message, without a traceback."""


class SettingsError(TiltyardError):
    """The config file or the flags are wrong, or ask for something that is not built."""


class GameError(TiltyardError):
    """The game could not be started or reached, or it sent something unusable."""


class NoPlayersLeft(GameError):  # noqa: N818
    """Every player of a pool has used up its restarts. Other pools may still have some."""


class CheckpointError(TiltyardError):
    """A run folder or a checkpoint cannot be read or written."""


class TrainingError(TiltyardError):
    """Training cannot go on, for want of memory or of finite numbers."""


class LearnerLostError(TrainingError):
    """One of several learner processes has gone."""
