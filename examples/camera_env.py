"""A build with one agent and a camera as a Gymnasium environment, in the manner of ChickAI.

Float properties set the experiment's conditions, and the game reports its measurements in them.

    python examples/camera_env.py BUILD [the player's arguments]
"""

import sys

import gymnasium

import tiltyard


class CameraEnv(gymnasium.ObservationWrapper):
    """Observes the camera alone. `reset(options=...)` sets properties, and `info` has them all."""

    def __init__(self, build, env_args=()):
        self.properties = tiltyard.FloatPropertiesChannel()
        game = tiltyard.gymnasium_env(build, env_args=env_args, side_channels=[self.properties])
        super().__init__(game)
        self.camera = None
        if isinstance(sensors := game.observation_space, gymnasium.spaces.Dict):
            self.camera = next(name for name, box in sensors.items() if len(box.shape) == 3)
            self.observation_space = sensors[self.camera]

    def observation(self, observation):
        return observation[self.camera] if self.camera else observation

    def reset(self, *, seed=None, options=None):
        for name, value in (options or {}).items():
            self.properties.set_property(name, value)
        image, info = super().reset(seed=seed)
        return image, info | self.properties.get_property_dict_copy()

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | self.properties.get_property_dict_copy()


def main(build, *env_args):
    with CameraEnv(build, env_args) as env:
        for brightness in (0.25, 1.0):
            image, _ = env.reset(options={"brightness": brightness})
            terminated = truncated = False
            while not (terminated or truncated):
                image, _, terminated, truncated, _ = env.step(env.action_space.sample())
            print(f"{image.dtype} {image.shape}", env.properties.get_property_dict_copy())


if __name__ == "__main__":
    main(*sys.argv[1:])
