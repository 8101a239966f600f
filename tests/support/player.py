"""A program that plays Unity's part. See `builds.py` for starting it.

It exits with 0 when told to stop or when the trainer is gone, and with 3 on a reply that breaks
the protocol. `--report FILE` appends JSON lines, each with an "event", the "pid" and the "port".
What it gets on other side channels than the engine's and the parameters' it sends back.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import grpc
import numpy as np

from tests.support import wire
from tests.support.faulty import FaultyGame
from tests.support.scripted import SCRIPTS, ScriptedGame
from tiltyard.specs import Actions


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--mlagents-port", type=int, required=True)
    add("-logFile", type=Path)
    add("-nographics", action="store_true", help="blanks the images, as in Unity")
    add("-batchmode", action="store_true")
    add("--scene", default="echo", help=f"a built-in scene, or one of {', '.join(SCRIPTS)}")
    add("--planted", help="instead of a scene: these behaviours of faulty.py, with commas between")
    add("--behavior", help="another name for the scene's behaviour")
    add("--fresh-ids", action="store_true", help="a new id for each episode of a scripted scene")
    add("--raw-visual", action="store_true", help="floats instead of PNG")
    add("--package", default="4.0.3")
    add("--communicator", default="1.5.0")
    add("--step-ms", type=float, default=0)
    add("--step-property", help="a float property to set to the number of each step")
    add("--report", type=Path)
    add("--wait-for-trainer", action="store_true", help="for a test that cannot start it later")
    add("--never-connect", action="store_true")
    for fault in ("crash", "hang", "quit", "nan"):
        add(f"--{fault}-after", type=int, help="this many steps; 0 is just after the handshake")
    add("--faulty-seed", type=int, help="only the player with this seed has the faults")
    add("--faulty-starts", type=int, help="only a port's first N starts do; needs --report")
    return parser.parse_args()


class BuiltInGame:
    def __init__(self, name, seed):
        from tiltyard.envs.scenes import make_scene  # slow to import

        self._scene = make_scene(name, seed)

    def set_parameters(self, parameters):
        self._scene.set_parameters({name: _sampler(sent) for name, sent in parameters.items()})

    def reset(self):
        return self._scene.by_team(self._scene.reset())

    def step(self, actions):
        return self._scene.by_team(self._scene.step(self._scene.joined(actions)))


def _sampler(sent):
    from tiltyard.settings import parameters

    if not isinstance(sent, list):
        return parameters.ConstantSampler(value=sent)
    kind, seed, *numbers = sent
    if kind == "uniform":
        return parameters.UniformSampler(seed=seed, min_value=numbers[0], max_value=numbers[1])
    if kind == "gaussian":
        return parameters.GaussianSampler(seed=seed, mean=numbers[0], st_dev=numbers[1])
    intervals = tuple(zip(numbers[::2], numbers[1::2], strict=True))
    return parameters.MultiRangeSampler(seed=seed, intervals=intervals)


class Player:
    def __init__(self, options):
        self.options = options
        self.is_old = options.communicator < "1.3"
        self.described = {}  # in the order of their first steps, as Unity keeps them
        self.decisions = 0

    def note(self, event, **facts):
        line = {"event": event, "pid": os.getpid(), "port": self.options.mlagents_port, **facts}
        for path, text in ((self.options.report, json.dumps(line)), (self.options.logFile, line)):
            if path is not None:
                with path.open("a") as file:
                    file.write(f"{text}\n")

    def play(self):
        options = self.options
        self.note("start", arguments=sys.argv[1:], display=os.environ.get("DISPLAY"))
        if options.never_connect:
            time.sleep(600)
        channel = grpc.insecure_channel(f"localhost:{options.mlagents_port}")
        if options.wait_for_trainer:
            grpc.channel_ready_future(channel).result(timeout=60)
        call = channel.unary_unary(wire.METHOD)
        welcome = wire.read_reply(call(wire.hello(options.package, options.communicator))).welcome
        if welcome is None:
            return "refused"
        self.note("welcome", **welcome)
        if options.planted:
            game = FaultyGame(options.planted.split(","), welcome["seed"])
        elif options.scene in SCRIPTS:
            game = ScriptedGame(options.scene, fresh_ids=options.fresh_ids)
        else:
            game = BuiltInGame(options.scene, welcome["seed"])
        is_faulty = self._is_faulty(welcome["seed"])

        message, steps, count = wire.header(), {}, 0
        while True:
            reply = wire.read_reply(call(message))
            if reply.status != 200:
                return "stopped"
            assert reply.has_command, "a reply without rl_input"
            if reply.is_reset or reply.parameters or reply.engine:
                self.note(
                    "orders", reset=reply.is_reset, parameters=reply.parameters, engine=reply.engine
                )
                game.set_parameters(reply.parameters)
            for address, payload in reply.messages:
                self.note(
                    "message", channel=str(address), text=payload.decode("latin1"), step=count
                )
            if is_faulty and count == options.crash_after:
                self.note("crash")
                os._exit(7)
            if is_faulty and count == options.hang_after:
                self.note("hang")
                time.sleep(600)
            if is_faulty and count == options.quit_after:
                call(wire.header(400))
                return "quit"
            steps = game.reset() if reply.is_reset else game.step(self._actions(reply, steps))
            if is_faulty and count == options.nan_after:
                next(iter(steps.values())).observations[-1][-1].flat[0] = np.nan
            if options.step_ms:
                time.sleep(options.step_ms / 1000)
            message = self._request(steps, count, reply.messages)
            count += 1

    def _wire_name(self, key):
        return f"{self.options.behavior or key.name}?team={key.team}"

    def _is_faulty(self, seed):
        options = self.options
        if options.faulty_starts is not None:
            start = f'"port": {options.mlagents_port}, "arguments"'
            if options.report.read_text().count(start) > options.faulty_starts:
                return False
        return options.faulty_seed in (None, seed)

    def _request(self, steps, count, messages):
        brains = [
            wire.brain(self._wire_name(key), *vars(step.spec.actions).values(), old=self.is_old)
            for key, step in steps.items()
            if key not in self.described
        ]
        self.described.update(dict.fromkeys(steps))
        records = {self._wire_name(key): [] for key in self.described}  # Unity lists idle ones too
        for key, step in steps.items():
            # Unity puts each ending wherever it falls among the decisions.
            places = [*range(step.endings), *range(step.decisions)]
            rows = sorted(range(len(places)), key=places.__getitem__)
            records[self._wire_name(key)] = [self._record(step, row) for row in rows]
        frames = wire.statistic("Player/Step", count, aggregation=1)
        frames += b"".join(wire.frame(*message) for message in messages)
        if self.options.step_property:
            frames += wire.float_property(self.options.step_property, count)
        return wire.request(records, brains, frames)

    def _record(self, step, row):
        done = row < step.endings
        return wire.record(
            int(step.agent_ids[row]),
            [
                self._observation(spec, values[row])
                for spec, values in zip(step.spec.observations, step.observations, strict=True)
            ],
            reward=step.rewards[row],
            done=done,
            interrupted=done and bool(step.interrupted[row]),
            forbidden=[] if done else (~step.allowed[row - step.endings]).tolist(),
            group_id=int(step.group_ids[row]),
            group_reward=step.group_rewards[row],
        )

    def _observation(self, spec, values):
        named = {"name": spec.name, "goal": spec.is_goal}
        if spec.is_uint8:
            pixels = np.full_like(values, 205) if self.options.nographics else values
            compress = not self.options.raw_visual
            return wire.image(pixels, self.options.package, compress=compress, **named)
        properties = ((1,), (4, 1), (1, 2, 2))[values.ndim - 1]
        return wire.observation(values.shape, values=values, properties=properties, **named)

    def _actions(self, reply, steps):
        asking = {key: step for key, step in steps.items() if step.decisions}
        given = {name for name, rows in reply.actions.items() if rows}
        assert given == set(map(self._wire_name, asking)), f"actions for {given}"
        actions = {}
        for key, step in asking.items():
            spec, rows = step.spec.actions, reply.actions[self._wire_name(key)]
            if self.is_old:
                rows = [([], old, []) if spec.branches else (old, [], []) for _, _, old in rows]
            continuous = np.array([row[0] for row in rows], np.float32)
            discrete = np.array([row[1] for row in rows], np.int32)
            assert continuous.shape == (step.decisions, spec.continuous), "continuous shape"
            assert discrete.shape == (step.decisions, len(spec.branches)), "discrete shape"
            assert (abs(continuous) <= 1).all(), "a continuous action outside [-1, 1]"
            assert (discrete < spec.branches).all(), "a discrete action out of range"
            columns = discrete + spec.branch_edges[:-1]
            assert np.take_along_axis(step.allowed, columns, 1).all(), "a masked action"
            actions[key] = Actions(continuous, discrete)
            self.decisions += step.decisions
        return actions


def main():
    player, status = Player(parse_options()), 0
    try:
        outcome = player.play()
    except grpc.RpcError:
        outcome = "lost the trainer"
    except AssertionError as violation:
        outcome, status = f"violation: {violation}", 3
    player.note("end", outcome=outcome, decisions=player.decisions)
    os._exit(status)  # a tidy exit takes as long as a whole test


if __name__ == "__main__":
    main()
