"""Which of a run's models plays each behaviour of a game."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tiltyard.errors import GameError
from tiltyard.evaluation.models import by_behavior, find_models, models_of_run, run_around
from tiltyard.evaluation.policy import Policy, SavedModel, load_model
from tiltyard.specs import ActionSpec, BehaviorKey, BehaviorSpec

logger = logging.getLogger(__name__)


class PolicyMap:
    """A lone model plays whatever it fits. Among several, each behaviour needs its namesake."""

    def __init__(
        self,
        path: Path,
        deterministic: bool,
        random: np.random.Generator,
        encoders: Sequence[str] = (),
    ) -> None:
        self._path = path
        self._asked_for = self._files = find_models(path)
        if (run := run_around(path)) and run != path.resolve():
            others = models_of_run(run, self._asked_for)
            if self._asked_for.keys() <= others.keys():
                self._files = others
        # Now, so that a bad file is refused before a game starts.
        self._networks = {
            f: load_model(f, deterministic, random, encoders) for f in self._files.values()
        }
        self._policies: dict[tuple[str, BehaviorSpec], Policy] = {}
        self.files: dict[str, Path] = {}  # by the behaviours that the game has shown

    def policy_for(self, key: BehaviorKey, spec: BehaviorSpec) -> Policy:
        behavior = key.name
        if (behavior, spec) not in self._policies:
            file = self.files[behavior] = self._file_for(behavior)
            _require_fit(file, self._networks[file], behavior, spec)
            self._policies[behavior, spec] = Policy(self._networks[file])
        return self._policies[behavior, spec]

    def warn_of_unused(self) -> None:
        for file in self._asked_for.values():
            if file not in self.files.values():
                logger.warning("%s was not judged: the game showed no agent for it.", file)

    def _file_for(self, behavior: str) -> Path:
        if len(self._files) == 1:
            return next(iter(self._files.values()))
        if file := by_behavior(self._files, behavior):
            return file
        raise GameError(
            f"The game has a behaviour named {behavior!r}, but the run of {self._path} has models "
            f"only for {', '.join(map(repr, self._files))}. Check --env and --env-args, or put a "
            f"model named {behavior}.onnx into the run folder."
        )


def _require_fit(file: Path, network: SavedModel, behavior: str, spec: BehaviorSpec) -> None:
    shapes = [sensor.shape for sensor in spec.observations]
    faults = []
    if not network.takes(shapes):
        faults.append(f"takes observations shaped {network.shapes}, but the game sends {shapes}")
    if network.actions != spec.actions:
        faults.append(
            f"has {_in_words(network.actions)}, but the game wants {_in_words(spec.actions)}"
        )
    if faults:
        raise GameError(
            f"{file} does not fit the behaviour {behavior!r}. It {'. It '.join(faults)}. Use the "
            "--env and --env-args that it was trained with. For a game with several behaviours, "
            "give a folder that has a model named after each."
        )


def _in_words(actions: ActionSpec) -> str:
    parts = [f"{actions.continuous} continuous actions"] if actions.continuous else []
    if actions.branches:
        parts.append(f"discrete branches {list(actions.branches)}")
    return " and ".join(parts) or "no actions"
