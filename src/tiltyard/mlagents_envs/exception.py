"""The errors that scripts for `mlagents_envs` catch."""

from tiltyard.errors import TiltyardError


class UnityException(TiltyardError):  # noqa: N818
    """The base of all the others."""


class UnityEnvironmentException(UnityException):
    """The game could not start, has crashed or is closed."""


class UnityCommunicatorStoppedException(UnityException):
    """The game has quit, or the Editor has left Play mode."""


class UnityTimeOutException(UnityException):
    """The game was silent for `timeout_wait` seconds."""


class UnityWorkerInUseException(UnityException):
    """Another program holds the port of this `worker_id`."""

    def __init__(self, worker_id: int) -> None:
        super().__init__(worker_id)  # so that it can be pickled

    def __str__(self) -> str:
        return (
            f"The port of worker {self.args[0]} is in use or reserved. Close the environment that "
            "holds it, or choose another worker_id or base_port."
        )


class UnityActionException(UnityException):
    """Actions have the wrong shape, or name no behaviour."""


class UnityObservationException(UnityException):
    """An observation does not fit its sensor."""


class UnitySideChannelException(UnityException):
    """A side channel was given wrong values."""


class UnityCommunicationException(UnityException):
    """Only for scripts that name it; nothing here raises it."""


class UnityPolicyException(UnityException):
    """Only for scripts that name it; nothing here raises it."""
