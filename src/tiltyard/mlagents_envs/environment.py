"""`UnityEnvironment`: a build, the Editor or a built-in scene, stepped by a script."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from tiltyard.errors import TiltyardError
from tiltyard.mlagents_envs.base_env import (
    ActionTuple,
    AgentId,
    BaseEnv,
    BehaviorMapping,
    BehaviorName,
    BehaviorSpec,
    DecisionSteps,
    TerminalSteps,
)
from tiltyard.mlagents_envs.conversion import BehaviorConverter, full_name
from tiltyard.mlagents_envs.exception import (
    UnityActionException,
    UnityCommunicatorStoppedException,
    UnityEnvironmentException,
    UnityException,
    UnityObservationException,
    UnityTimeOutException,
    UnityWorkerInUseException,
)
from tiltyard.mlagents_envs.game import ManualGame
from tiltyard.settings.arguments import in_python
from tiltyard.specs import Actions, BehaviorKey, Step
from tiltyard.unity.codec import ObservationError
from tiltyard.unity.messages import COMMUNICATOR_VERSION
from tiltyard.unity.pool import GameStoppedError, GameTimeoutError
from tiltyard.unity.server import PortBusyError
from tiltyard.unity.side_channels import SideChannel
from tiltyard.wrappers.environment import StepError, name_of

# Scripts import these from here as often as from their own modules.
__all__ = [
    "ActionTuple",
    "AgentId",
    "BaseEnv",
    "BehaviorMapping",
    "BehaviorName",
    "BehaviorSpec",
    "DecisionSteps",
    "SideChannel",
    "TerminalSteps",
    "UnityActionException",
    "UnityCommunicatorStoppedException",
    "UnityEnvironment",
    "UnityEnvironmentException",
    "UnityTimeOutException",
]

_ERRORS: dict[type[TiltyardError], type[UnityException]] = {
    GameStoppedError: UnityCommunicatorStoppedException,
    GameTimeoutError: UnityTimeOutException,
    ObservationError: UnityObservationException,
    StepError: UnityActionException,
}
_OTHER_NAMES = {"`env`": "`file_name`", "`editor_port`": "`base_port`", "`xvfb=True`": "xvfb-run"}


class UnityEnvironment(BaseEnv):
    """Making it starts the game, or waits for Play in the Editor if `file_name` is None."""

    API_VERSION = COMMUNICATOR_VERSION
    DEFAULT_EDITOR_PORT = 5004
    BASE_ENVIRONMENT_PORT = 5005

    def __init__(
        self,
        file_name: str | PathLike[str] | None = None,
        worker_id: int = 0,
        base_port: int | None = None,
        seed: int = 0,
        no_graphics: bool = False,
        no_graphics_monitor: bool = False,
        timeout_wait: float = 60,
        additional_args: Sequence[str] | None = None,
        side_channels: Sequence[SideChannel] | None = None,
        log_folder: str | PathLike[str] | None = None,
        num_areas: int = 1,
    ) -> None:
        is_editor = file_name is None
        if is_editor and worker_id:
            raise UnityEnvironmentException(
                f"There is one Editor, so worker_id cannot be {worker_id}. Leave it at 0, or name "
                "a build in file_name."
            )
        if base_port is None:
            base_port = self.DEFAULT_EDITOR_PORT if is_editor else self.BASE_ENVIRONMENT_PORT
        self._side_channels = list(side_channels or ())
        self._behaviors: dict[BehaviorName, BehaviorConverter] = {}
        self._specs: dict[BehaviorName, BehaviorSpec] = {}
        self._steps: dict[BehaviorName, tuple[DecisionSteps, TerminalSteps]] = {}
        self._actions: dict[BehaviorName, ActionTuple] = {}
        self._is_closed = False
        port = int(base_port + worker_id)
        try:
            self._game = ManualGame(
                file_name,
                env_args=additional_args or (),
                side_channels=self._side_channels,
                seed=int(seed or 0) % 2**31,
                no_graphics=bool(no_graphics or (no_graphics_monitor and worker_id)),
                timeout_wait=math.ceil(timeout_wait),
                num_areas=int(num_areas),
                base_port=port,
                editor_port=port,
            )
            log = Path(log_folder, f"Player-{worker_id}.log") if log_folder else None
            self._versions = self._game.connect(log)
        except PortBusyError:
            raise UnityWorkerInUseException(worker_id) from None
        except TiltyardError as error:
            raise _translated(error) from None

    @property
    def behavior_specs(self) -> Mapping[BehaviorName, BehaviorSpec]:
        return BehaviorMapping(self._specs)

    def reset(self) -> None:
        self._require_open()
        try:
            self._take(self._game.restart())
        except TiltyardError as error:
            raise _translated(error) from None

    def get_steps(self, behavior_name: BehaviorName) -> tuple[DecisionSteps, TerminalSteps]:
        if behavior_name not in self._steps:
            known = f"It has {list(self._specs)}." if self._specs else "Call reset() first."
            raise UnityActionException(f"The game has no behaviour {behavior_name!r}. {known}")
        return self._steps[behavior_name]

    def set_actions(self, behavior_name: BehaviorName, action: ActionTuple) -> None:
        self._require_shapes(behavior_name, action, len(self._decisions(behavior_name)))
        self._actions[behavior_name] = action

    def set_action_for_agent(
        self, behavior_name: BehaviorName, agent_id: AgentId, action: ActionTuple
    ) -> None:
        decisions = self._decisions(behavior_name)
        self._require_shapes(behavior_name, action, 1)
        if agent_id not in decisions:
            raise IndexError(
                f"Agent {agent_id} of {behavior_name!r} is not waiting for an action. "
                "Give actions only to the agents of the latest DecisionSteps."
            )
        row, batch = decisions.agent_id_to_index[agent_id], self._actions_of(behavior_name)
        batch.continuous[row], batch.discrete[row] = action.continuous[0], action.discrete[0]

    def step(self) -> None:
        self._require_open()
        if not self._game.has_begun:
            self.reset()
            return
        actions = {}
        for name, behavior in self._behaviors.items():
            if self._steps[name][0]:
                batch = self._actions_of(name)
                actions[name_of(behavior.key)] = Actions(batch.continuous, batch.discrete)
        try:
            self._take(self._game.advance(actions))
        except TiltyardError as error:
            raise _translated(error) from None

    def close(self) -> None:
        if self._is_closed:
            raise UnityEnvironmentException("This environment is closed already.")
        self._is_closed = True
        self._game.close()

    def _require_open(self) -> None:
        if self._is_closed or self._game.is_lost:
            raise UnityEnvironmentException(
                "This environment's game has ended. Make a new UnityEnvironment to go on."
            )

    def _decisions(self, name: BehaviorName) -> DecisionSteps:
        return UnityEnvironment.get_steps(self, name)[0]  # a subclass may return other things

    def _actions_of(self, name: BehaviorName) -> ActionTuple:
        if name not in self._actions:
            rows = len(self._steps[name][0])
            self._actions[name] = self._specs[name].action_spec.empty_action(rows)
        return self._actions[name]

    def _require_shapes(self, name: BehaviorName, action: ActionTuple, rows: int) -> None:
        spec = self._specs[name].action_spec
        for kind, width in ("continuous", spec.continuous_size), ("discrete", spec.discrete_size):
            shape = getattr(getattr(action, kind, None), "shape", None)
            if shape != (rows, width):
                given = "are missing" if shape is None else f"have the shape {shape}"
                raise UnityActionException(
                    f"The {kind} actions for {name!r} {given}. Give an ActionTuple in which they "
                    f"have the shape {(rows, width)}: a row of {width} for each agent."
                )

    def _take(self, steps: Mapping[BehaviorKey, Step]) -> None:
        self._actions = {}
        for key, step in steps.items():  # in the game's order, since scripts take the first
            if (name := full_name(key)) not in self._behaviors:
                self._behaviors[name] = BehaviorConverter(key, step.spec, self._versions)
                self._specs[name] = self._behaviors[name].spec
        for name, behavior in self._behaviors.items():
            self._steps[name] = behavior.convert(steps.get(behavior.key))


def _translated(error: TiltyardError) -> TiltyardError:
    """The error that a script expects, with the names of its own arguments."""
    if isinstance(error, UnityException):  # from the script's own side channel
        return error
    message = in_python(str(error))
    for ours, theirs in _OTHER_NAMES.items():
        message = message.replace(ours, theirs)
    return _ERRORS.get(type(error), UnityEnvironmentException)(message)
