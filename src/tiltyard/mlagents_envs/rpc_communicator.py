"""Scripts, Animal-AI's among them, import these two errors from here."""

from tiltyard.mlagents_envs.exception import UnityTimeOutException, UnityWorkerInUseException

__all__ = ["UnityTimeOutException", "UnityWorkerInUseException"]
