"""Stable-Baselines3's PPO on all the agents of a Unity build, or of a scene such as scene:ball.

    python examples/stable_baselines.py BUILD STEPS [the player's arguments]

The agents must all decide together.
A game with one agent needs no adapter: `PPO("MlpPolicy", tiltyard.gymnasium_env(BUILD))`.
"""

import sys

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

import tiltyard


class Agents(VecEnv):
    """Stable-Baselines3 has a vector interface of its own, which this puts over Gymnasium's."""

    def __init__(self, env):
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        return self.env.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, info = self.env.step(self.actions)
        if not info["is_deciding"].all():
            raise RuntimeError("Stable-Baselines3 needs agents that all decide at every step.")
        ended = terminated | truncated
        infos = [{"TimeLimit.truncated": is_cut_short} for is_cut_short in truncated]
        for agent in ended.nonzero()[0]:
            infos[agent]["terminal_observation"] = info["final_obs"][agent]
        return observations, rewards, ended, infos

    def close(self):
        self.env.close()

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name, value, indices=None):
        setattr(self.env, attr_name, value)

    def env_method(self, method_name, *args, indices=None, **kwargs):
        raise NotImplementedError("The agents share one game, and have no methods of their own.")

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False for _ in self._get_indices(indices)]


def main(build, steps, *env_args):
    env = VecMonitor(Agents(tiltyard.gymnasium_vector_env(build, env_args=env_args, seed=0)))
    try:
        has_several_sensors = isinstance(env.observation_space, gymnasium.spaces.Dict)
        policy = "MultiInputPolicy" if has_several_sensors else "MlpPolicy"
        model = PPO(policy, env, n_steps=128, batch_size=128, seed=0, device="cpu")
        before, _ = evaluate_policy(model, env, n_eval_episodes=2 * env.num_envs)
        model.learn(int(steps))
        after, _ = evaluate_policy(model, env, n_eval_episodes=2 * env.num_envs)
    finally:
        env.close()
    print(f"The mean return went from {before:.2f} to {after:.2f}.")
    return before, after


if __name__ == "__main__":
    main(*sys.argv[1:])
