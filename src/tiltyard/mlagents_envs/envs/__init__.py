"""The wrappers of `mlagents_envs`, which follow the older interfaces of Gym and PettingZoo."""
