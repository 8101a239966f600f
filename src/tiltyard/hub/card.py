"""The model card: a page for people, under the metadata that the Deep RL course's tools read."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tiltyard.checkpoints import layout
from tiltyard.evaluation.curves import read_curves
from tiltyard.metrics import tags
from tiltyard.metrics.console import one_line
from tiltyard.metrics.writers import read_events

CARD = "README.md"
PICTURE = "reward.png"

_TASK = "reinforcement-learning"
_PUNCTUATION = re.compile(r"[!-,/:-@\[-`{-~]")


class Result(NamedTuple):
    """A behaviour's last summary in training."""

    behavior: str
    trainer: str
    step: int | None = None
    mean: float | None = None
    deviation: float | None = None
    group_mean: float | None = None
    elo: float | None = None

    @property
    def reward(self) -> str | None:
        """As the course writes it. Its score is the first number less the second."""
        if self.mean is None:
            return None
        spread = "" if self.deviation is None else f" +/- {self.deviation:.2f}"
        return f"{self.mean:.2f}{spread}"


def result_in(directory: Path, behavior: str, trainer: str) -> Result:
    curves = {subject.tag: curve for subject, curve in read_curves(directory).items()}
    last = {tag: float(curve.values[-1]) for tag, curve in curves.items()}
    if tags.CUMULATIVE_REWARD not in curves:
        return Result(behavior, trainer, elo=last.get(tags.ELO))
    step, mean = int(curves[tags.CUMULATIVE_REWARD].steps[-1]), last[tags.CUMULATIVE_REWARD]
    deviation = _deviation(directory, step, mean)
    group_mean = last.get(tags.GROUP_CUMULATIVE_REWARD)
    return Result(behavior, trainer, step, mean, deviation, group_mean, last.get(tags.ELO))


def _deviation(directory: Path, step: int, mean: float) -> float | None:
    """From the histogram of that summary. A start that was abandoned may have one at that step."""
    for file in reversed(layout.event_files(directory)):
        for event, _ in read_events(file.read_bytes()):
            for value in event.summary.value if event.step == step else ():
                if value.tag == f"{tags.CUMULATIVE_REWARD}_hist" and (count := value.histo.num):
                    its_mean = value.histo.sum / count
                    if math.isclose(its_mean, mean, rel_tol=1e-4, abs_tol=1e-4):
                        return math.sqrt(max(value.histo.sum_squares / count - its_mean**2, 0))
    return None


def model_card(repo_id: str, results: Sequence[Result], game: str, has_picture: bool) -> str:
    """`game` has the flags that name the game."""
    name = repo_id.rpartition("/")[2]
    title = " and ".join(_text(each.behavior) for each in results)
    paragraphs = [
        f"---\n{yaml.safe_dump(_metadata(name, results), sort_keys=False)}---",
        f"# An agent for {title}",
        "A model for Unity ML-Agents, shared with tiltyard.",
        "## Result",
        _table(results),
        "These figures are from the last summary in training, and not from an evaluation of the "
        "final model. The reward is the mean and the standard deviation of its episodes.",
        *([f"![The reward during training]({PICTURE})"] if has_picture else []),
        "## Use it",
        "In Unity, choose the `.onnx` file as the Model in the agent's Behavior Parameters. To "
        "measure the model or to train it further:",
        f"    tiltyard pull --repo-id {repo_id} --local-dir results\n"
        f"    tiltyard eval results/{name} {game}\n"
        f"    tiltyard train --resume --run-id {name} --max-steps STEPS {game}",
        "If the game is one of those at https://huggingface.co/unity, you can watch the model play "
        f"there. Choose `{repo_id}`, and then its `.onnx` file.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _metadata(name: str, results: Sequence[Result]) -> dict[str, Any]:
    behaviors = [one_line(each.behavior) for each in results]
    games = [f"ML-Agents-{behavior}" for behavior in behaviors]
    metadata: dict[str, Any] = {
        "library_name": "ml-agents",
        "pipeline_tag": _TASK,
        "tags": [*behaviors, *games, "ml-agents", "deep-reinforcement-learning", _TASK, "tiltyard"],
    }
    scores = [
        {
            "task": {"type": _TASK, "name": _TASK},
            "dataset": {"name": game, "type": re.sub(r"[^A-Za-z0-9_.-]", "-", game)},
            "metrics": [{"type": "mean_reward", "name": "mean_reward", "value": each.reward}],
        }
        for game, each in zip(games, results, strict=True)
        if each.reward
    ]
    return metadata | ({"model-index": [{"name": name, "results": scores}]} if scores else {})


def _table(results: Sequence[Result]) -> str:
    def number(value: float | None, form: str) -> str | None:
        return None if value is None else format(value, form)

    columns: dict[str, list[str | None]] = {
        "Behaviour": [_text(each.behavior) for each in results],
        "Trainer": [each.trainer for each in results],
        "Step": [number(each.step, ",") for each in results],
        "Reward": [each.reward or "not recorded" for each in results],
        "Group reward": [number(each.group_mean, ".2f") for each in results],
        "ELO": [number(each.elo, ".0f") for each in results],
    }
    filled = [[heading, "---", *cells] for heading, cells in columns.items() if any(cells)]
    rows = (" | ".join(cell or "" for cell in row) for row in zip(*filled, strict=True))
    return "\n".join(f"| {row} |" for row in rows)


def _text(name: str) -> str:
    """As Markdown that shows just these characters."""
    return _PUNCTUATION.sub(r"\\\g<0>", one_line(name))
