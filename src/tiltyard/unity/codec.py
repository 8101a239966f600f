"""Steps in and actions out, for one connection."""

from collections.abc import Callable, Mapping

from tiltyard.errors import GameError
from tiltyard.settings.game import ImageOrder
from tiltyard.specs import ActionSpec, BehaviorKey
from tiltyard.steps import Actions, GameStatistic, Step
from tiltyard.unity import replies
from tiltyard.unity.behaviors import BehaviorReader, action_spec, behavior_key
from tiltyard.unity.messages import Message
from tiltyard.unity.side_channels import read_statistics
from tiltyard.unity.versions import GameVersions


class Codec:
    """Remembers the behaviours, since a game describes each only once."""

    def __init__(
        self, versions: GameVersions, image_order: ImageOrder, warn: Callable[[str], None]
    ) -> None:
        self._versions, self._image_order, self._warn = versions, image_order, warn
        self._action_specs: dict[str, ActionSpec] = {}
        self._readers: dict[str, BehaviorReader] = {}
        self._writers: dict[BehaviorKey, replies.ActionWriter] = {}

    def read(self, output: Message) -> tuple[dict[BehaviorKey, Step], list[GameStatistic]]:
        if output.HasField("introduction"):
            for brain in output.introduction.brains:
                self._action_specs[brain.name] = action_spec(brain)
        steps = {}
        records = output.records
        for entry in records.behaviors:
            if agents := entry.agents.records[:]:
                reader = self._readers.get(entry.name) or self._meet(entry.name, agents[0])
                if reader.key in steps:
                    raise GameError(
                        f"The game listed behaviour {reader.key.name!r}, team {reader.key.team}, "
                        "twice in one message. Rename one of them."
                    )
                steps[reader.key] = reader.read(agents)
        return steps, read_statistics(records.side_channel)

    def write(self, actions: Mapping[BehaviorKey, Actions], side_channel: bytes) -> bytes:
        writers = self._writers
        return replies.step([writers[key].write(actions[key]) for key in actions], side_channel)

    def _meet(self, wire_name: str, first: Message) -> BehaviorReader:
        key = behavior_key(wire_name)
        actions = self._action_specs.get(wire_name)
        if actions is None:
            raise GameError(
                f"The game sent agents of behaviour {key.name!r} without describing its actions. "
                "Build it with an unmodified ML-Agents package."
            )
        reader = BehaviorReader(key, actions, first, self._versions, self._image_order, self._warn)
        self._readers[wire_name] = reader
        self._writers[key] = replies.ActionWriter(
            wire_name, actions, as_floats=self._versions.reads_actions_as_floats
        )
        return reader
