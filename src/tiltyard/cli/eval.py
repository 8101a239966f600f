"""`tiltyard eval`."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiltyard.cli.flags import add_encoder_flag, add_game_flags, overrides_in, positive_int
from tiltyard.cli.main import log_on_stderr, parser_of, show
from tiltyard.metrics.console import one_line

if TYPE_CHECKING:
    from tiltyard.evaluation.episodes import EvaluationResult
    from tiltyard.evaluation.estimates import Estimate


def run(words: Sequence[str]) -> None:
    typed = _parser().parse_args(words)
    flags = overrides_in(vars(typed))
    del flags["deterministic"]  # its own flag, which shares its name with a setting
    # Not only warnings: the Editor's user must be told when to press Play.
    log_on_stderr("debug" in flags)

    from tiltyard.evaluation.evaluator import evaluate

    video = typed.video and typed.video.expanduser()
    with redirect_stdout(sys.stderr):  # what an environment prints would spoil the JSON
        scores = evaluate(
            typed.model.expanduser(),
            flags,
            typed.episodes,
            typed.deterministic,
            video,
            typed.encoder,
        )
    if typed.json:
        show(json.dumps({name: _as_data(score) for name, score in scores.items()}, indent=2))
    else:
        show("\n".join(_as_text(name, score) for name, score in scores.items()))


def _parser() -> argparse.ArgumentParser:
    parser = parser_of("eval")
    parser.usage = "%(prog)s MODEL [flags]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="A run folder, a checkpoint or an ONNX file.")
    add(
        "--episodes",
        type=positive_int,
        default=100,
        metavar="N",
        help="Per behaviour. Default: 100.",
    )
    add("--deterministic", action="store_true", help="Take the likeliest actions.")
    add("--json", action="store_true", help="Print the result as JSON.")
    add("--video", type=Path, metavar="FILE", help="Record a .gif or an .mp4. Not for Unity games.")
    add_encoder_flag(parser)
    add_game_flags(parser)
    return parser


def _as_data(score: "EvaluationResult") -> dict[str, Any]:
    data: dict[str, Any] = {}
    for name, estimate in (("return", score.own_return), ("group_return", score.group_return)):
        if estimate is not None:
            mean, margin = estimate
            data[f"mean_{name}"] = mean
            data[f"{name}_interval"] = None if margin is None else [mean - margin, mean + margin]
    if score.opponents:
        data |= {"played_itself": score.model in score.opponents, "note": _about_opponents(score)}
    return data | {
        "mean_length": score.mean_length,
        "episodes": score.episodes,
        "model": str(score.model),
    }


def _as_text(behavior: str, score: "EvaluationResult") -> str:
    noun = "episode" if score.episodes == 1 else "episodes"
    lines = [
        one_line(f"{behavior}: {score.episodes:,} {noun} of {score.model}"),
        f"Mean return          {_in_words(score.own_return)}",
    ]
    if score.group_return is not None:
        lines.append(f"Mean group return    {_in_words(score.group_return)}")
    lines.append(f"Mean episode length  {score.mean_length:.1f} decisions")
    if score.opponents:
        lines.append(one_line(_about_opponents(score)))
    return "\n  ".join(lines)


def _about_opponents(score: "EvaluationResult") -> str:
    others = ["itself" if model == score.model else str(model) for model in score.opponents]
    return (
        f"The model played against {' and '.join(others)}. Where one side's win is the other's "
        "loss, the return stays level however well both play. Judge self-play by its ELO, which "
        "`tiltyard plot` draws."
    )


def _in_words(estimate: "Estimate") -> str:
    mean, margin = estimate
    if margin is None:
        return f"{mean:.3f}"
    return f"{mean:.3f} (95% interval {mean - margin:.3f} to {mean + margin:.3f})"
