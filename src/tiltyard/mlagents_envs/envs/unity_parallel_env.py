"""All agents at once, with the interface of PettingZoo 1.15."""

from collections.abc import Mapping
from typing import Any

from pettingzoo import ParallelEnv

from tiltyard.mlagents_envs.envs.unity_pettingzoo_base_env import UnityPettingzooBaseEnv


class UnityParallelEnv(UnityPettingzooBaseEnv, ParallelEnv):  # type: ignore[misc]
    def reset(self) -> dict[str, Any]:
        super().reset()
        return self._observations

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        """Returns the observations, rewards, dones and infos."""
        self._require_open()
        if actions:
            self._require_agents()
        for agent, action in actions.items():
            self._set_action(agent, action)
        self._advance()
        self._live = [agent for agent in self._live if not self.dones[agent]]
        return self._observations, self.rewards, self.dones, self.infos
