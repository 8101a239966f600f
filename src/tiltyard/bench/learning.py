"""`bench --learning`: the steps and seconds until a saved model reaches a task's target."""

import csv
import json
import logging
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import gymnasium
import yaml

from tiltyard.bench.runner import player_arguments, run_watched, write_launcher
from tiltyard.checkpoints import layout
from tiltyard.envs.configs import settings_for
from tiltyard.envs.scenes import make_scene
from tiltyard.errors import SettingsError
from tiltyard.evaluation.evaluator import evaluate
from tiltyard.files import write_json, writing
from tiltyard.plugins import require_installed
from tiltyard.settings.game import SCENE_PREFIX

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
AGENTS = 12  # copies of a Gymnasium task, as a scene has about so many training areas
_MODELS, _EPISODES = 20, 24
_OFF_POLICY_SHARE = 0.2  # of a task's steps, for a trainer that is meant to need fewer


class Task(NamedTuple):
    env: str
    target: float
    steps: int  # enough for PPO
    needs: str | None = None  # a module that Gymnasium imports for it


TASKS = {
    "ball": Task("scene:ball", 18, 80_000),
    "push": Task("scene:push", 0.8, 200_000),
    "crawler": Task("scene:crawler", 7, 200_000),
    "cartpole": Task("gym:CartPole-v1", 450, 100_000),
    "acrobot": Task("gym:Acrobot-v1", -100, 100_000),
    "pendulum": Task("gym:Pendulum-v1", -250, 200_000),
    "lander": Task("gym:LunarLander-v3", 200, 500_000, "Box2D"),
    "hopper": Task("gym:Hopper-v5", 1500, 600_000, "mujoco"),
    "walker": Task("gym:Walker2d-v5", 1500, 800_000, "mujoco"),
}


class Point(NamedTuple):
    step: int
    seconds: float
    mean_return: float


@dataclass(frozen=True)
class Curve:
    task: str
    trainer: str
    seed: int
    points: list[Point]

    @property
    def first_good(self) -> Point | None:
        return next((p for p in self.points if p.mean_return >= TASKS[self.task].target), None)


def checked_tasks(names: Sequence[str]) -> list[str]:
    """With none named, those that need no further package."""
    for name in names:
        if name not in TASKS:
            raise SettingsError(f"There is no task {name!r}. Choose from: {', '.join(TASKS)}.")
        if module := TASKS[name].needs:
            require_installed(module, f'"gymnasium[{module.lower()}]"', name)
    return list(names) or [name for name, task in TASKS.items() if not task.needs]


class Paced(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium task that takes as long as a game would."""

    def __init__(self, name: str, step_ms: float) -> None:
        super().__init__(gymnasium.make(name))
        self._seconds = step_ms / 1000

    def step(self, action: Any) -> Any:
        time.sleep(self._seconds)
        return super().step(action)


def measure(
    tasks: Sequence[str],
    trainers: Sequence[str],
    seeds: Sequence[int],
    steps: int | None,
    step_ms: float,  # for each agent's step
    should_stop: Callable[[], bool],
) -> Iterator[Curve]:
    for seed, name, trainer in product(seeds, tasks, trainers):
        logger.info("Training %s with %s and the seed %d.", name, trainer, seed)
        with tempfile.TemporaryDirectory(prefix="tiltyard-", ignore_cleanup_errors=True) as place:
            folder, config = Path(place), Path(place, "config.yaml")
            written = _config(TASKS[name], trainer, seed, steps, step_ms, folder)
            config.write_text(yaml.safe_dump(written), encoding="utf-8")
            command = [sys.executable, "-P", "-m", "tiltyard", "train", str(config)]
            run_watched(command, folder / "log", should_stop)
            yield Curve(name, trainer, seed, list(_points(TASKS[name], folder / "run")))


def _config(
    task: Task, trainer: str, seed: int, steps: int | None, step_ms: float, folder: Path
) -> dict[str, Any]:
    """The task's own PPO config, as `--trainer` changes it."""
    flags = {"env_path": task.env, "trainer_type": trainer, "seed": seed}
    settings = settings_for(None, flags | {"results_dir": str(folder), "run_id": "run"})
    (behavior,) = settings.behaviors_by_place.values()
    is_frugal = behavior.is_auto or behavior.trainer.streams
    steps = steps or int(task.steps * (_OFF_POLICY_SHARE if is_frugal else 1))
    every = max(steps // _MODELS, 1)
    behavior = behavior.replace(
        max_steps=steps, summary_freq=every, checkpoint_interval=every, keep_checkpoints=0
    )
    env = settings.env_settings
    if scene := env.scene:
        delay = step_ms * make_scene(scene, 0).default_options.agents
        build = write_launcher(folder, sys.platform)
        env = env.replace(env_path=str(build), env_args=player_arguments(scene, (), delay))
    else:
        arguments = f"name={task.env.partition(':')[2]}", f"step_ms={step_ms}"
        path = f"python:{__name__}:Paced"
        env = env.replace(env_path=path, env_args=arguments, num_envs=AGENTS, num_collectors=1)
    return settings.replace(default_settings=behavior, behaviors={}, env_settings=env).as_saved()


def _points(task: Task, run: Path) -> Iterator[Point]:
    """Each numbered model plays with drawn actions, as it would in Unity."""
    (directory,) = layout.behavior_dirs(run)
    with (directory / layout.STATS).open(encoding="utf-8-sig", newline="") as table:
        times = {int(row["Step"]): float(row["Time Elapsed"]) for row in csv.DictReader(table)}
    status = json.loads((run / layout.STATUS).read_bytes())
    (listed,) = (keys["checkpoints"] for keys in status.values() if "checkpoints" in keys)
    copies = 1 if task.env.startswith(SCENE_PREFIX) else _EPISODES
    flags = {"env_path": task.env, "seed": 0, "num_envs": copies}
    for step in sorted(entry["steps"] for entry in listed):
        (result,) = evaluate(layout.numbered(directory, step, ".onnx"), flags, _EPISODES).values()
        seconds = max((elapsed for at, elapsed in times.items() if at <= step), default=0.0)
        yield Point(step, seconds, result.own_return.mean)


def table_of(curves: Sequence[Curve]) -> str:
    """Medians over the seeds. A run that never reached the target counts as endless."""
    lines = [f"{'task':10}{'trainer':9}{'target':>8}{'steps':>10}{'seconds':>9}{'last return':>13}"]
    for task, trainer in dict.fromkeys((curve.task, curve.trainer) for curve in curves):
        own = [curve for curve in curves if (curve.task, curve.trainer) == (task, trainer)]
        firsts = [curve.first_good or (math.inf, math.inf) for curve in own]
        steps, seconds = (median(first[index] for first in firsts) for index in range(2))
        reached = f"{steps:>10,.0f}{seconds:>9,.0f}" if steps < math.inf else f"{'not reached':>19}"
        last = median(curve.points[-1].mean_return for curve in own)
        lines.append(f"{task:10}{trainer:9}{TASKS[task].target:>8g}{reached}{last:>13.2f}")
    return "\n".join(lines)


def write_curves(curves: Sequence[Curve], folder: Path, step_ms: float) -> list[Path]:
    from matplotlib.figure import Figure

    paths = [folder / "learning.json", folder / "learning.png"]
    document = {"format_version": FORMAT_VERSION, "step_ms": step_ms, "point": Point._fields}
    write_json(paths[0], document | {"curves": [asdict(curve) for curve in curves]})

    tasks = list(dict.fromkeys(curve.task for curve in curves))
    trainers = list(dict.fromkeys(curve.trainer for curve in curves))
    columns = min(len(tasks), 3)
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=(3 * columns, 2.3 * rows + 0.3), layout="constrained")
    lines = {}
    for number, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, columns, number, title=task, xlabel="Seconds")
        axes.set_ylabel("Mean return" if (number - 1) % columns == 0 else "")
        axes.axhline(TASKS[task].target, color="grey", linestyle=":", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
        for curve in (curve for curve in curves if curve.task == task):
            _, seconds, returns = zip(*curve.points, strict=True)
            color = f"C{trainers.index(curve.trainer)}"
            (lines[curve.trainer],) = axes.plot(seconds, returns, color=color, linewidth=1.4)
    figure.legend(lines.values(), lines, loc="outside upper right", ncols=4, frameon=False)
    with writing(paths[1]) as stream:
        figure.savefig(stream, format="png", dpi=100)
    return paths
