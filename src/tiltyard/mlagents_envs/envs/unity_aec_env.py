"""One agent after another, with the interface of PettingZoo 1.15."""

from typing import Any

from pettingzoo import AECEnv

from tiltyard.mlagents_envs.envs.unity_pettingzoo_base_env import UnityPettingzooBaseEnv


class UnityAECEnv(UnityPettingzooBaseEnv, AECEnv):  # type: ignore[misc]
    """The game moves once every agent of its latest message has had its turn."""

    @property
    def agent_selection(self) -> str:
        return self._turns[self._turn if self._live else 0]

    def observe(self, agent_id: str) -> tuple[Any, float, bool, dict[str, Any]]:
        reward = self._cumulative_rewards[agent_id]
        return self._observations[agent_id], reward, self.dones[agent_id], self.infos[agent_id]

    def last(self, observe: bool = True) -> tuple[Any, float, bool, dict[str, Any]]:
        observation, reward, done, info = self.observe(self.agent_selection)
        return observation if observe else None, reward, done, info

    def step(self, action: Any) -> None:
        self._require_open()
        self._require_agents()
        agent = self.agent_selection
        self._set_action(agent, action)
        if self.dones[agent]:
            self._live.remove(agent)
            self.dones = {other: done for other, done in self.dones.items() if other != agent}
            self.infos = {other: self.infos[other] for other in self.dones}
        self.rewards = dict.fromkeys(self.dones, 0.0)
        self._turn += 1
        if self._turn == len(self._turns) and self._live:
            self._advance()
