"""Which slot each living agent has. Slots are reused, so ever new ids cost no memory."""

from tiltyard.specs import Array

NOBODY = -1


class Roster:
    def __init__(self) -> None:
        self.size = 0  # every slot is below this
        self._free: list[int] = []
        self._slots: dict[tuple[int, int], dict[int, int]] = {}  # by (env, team), then by id

    def __len__(self) -> int:
        return self.size - len(self._free)

    def look_up(self, env_id: int, team: int, agent_ids: Array, endings: int) -> list[int]:
        """Each record's slot. An ending gives up its id, and its slot must then be released.

        An ending of an agent that never decided gets NOBODY.
        """
        table = self._slots.setdefault((env_id, team), {})
        ids = agent_ids.tolist()
        slots = [table.pop(agent_id, NOBODY) for agent_id in ids[:endings]]
        for agent_id in ids[endings:]:
            slot = table.get(agent_id)
            if slot is None:
                slot = table[agent_id] = self._free.pop() if self._free else self._new_slot()
            slots.append(slot)
        return slots

    def living(self, env_id: int, team: int) -> list[int]:
        return list(self._slots[env_id, team].values())

    def release(self, slots: list[int]) -> None:
        self._free += slots

    def remove(self, env_id: int) -> list[int]:
        """Forget an environment's agents, and return their slots to be released."""
        keys = [key for key in self._slots if key[0] == env_id]
        return [slot for key in keys for slot in self._slots.pop(key).values()]

    def _new_slot(self) -> int:
        self.size += 1
        return self.size - 1
