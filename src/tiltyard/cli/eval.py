"""`tiltyard eval`."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tiltyard.cli.flags import add_encoder_flag, add_game_flags, overrides_in, positive_int
from tiltyard.cli.main import log_on_stderr, parser_of, show


def run(words: Sequence[str]) -> None:
    parser = _parser()
    typed = parser.parse_args(words)
    if typed.video and (typed.all or typed.opponent):
        parser.error("--video records one model, so leave out --all and --opponent")
    flags = overrides_in(vars(typed))
    del flags["deterministic"]  # its own flag, which shares its name with a setting
    # Not only warnings: the Editor's user must be told when to press Play.
    log_on_stderr("debug" in flags)
    with redirect_stdout(sys.stderr):  # what an environment prints would spoil the JSON
        data, text = _judge(typed, flags)
    show(json.dumps(data, indent=2) if typed.json else text)


def _judge(typed: argparse.Namespace, flags: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    from tiltyard.cli import eval_results as results
    from tiltyard.evaluation.evaluator import evaluate
    from tiltyard.evaluation.match import play_match
    from tiltyard.evaluation.ranking import rank_models

    paths = typed.model, typed.opponent, typed.video
    model, opponent, video = (path and path.expanduser() for path in paths)
    how = flags, typed.episodes, typed.deterministic
    if typed.all:
        rankings = rank_models(model, *how, typed.encoder, opponent).items()
        return (
            {name: results.ranking_as_data(each) for name, each in rankings},
            "\n".join(results.ranking_as_text(name, each) for name, each in rankings),
        )
    if opponent:
        match = model, opponent, play_match(model, opponent, *how, typed.encoder)
        return results.match_as_data(*match), results.match_as_text(*match)
    scores = evaluate(model, *how, video, typed.encoder).items()
    return (
        {name: results.returns_as_data(score) for name, score in scores},
        "\n".join(results.returns_as_text(name, score) for name, score in scores),
    )


def _parser() -> argparse.ArgumentParser:
    parser = parser_of("eval")
    parser.usage = "%(prog)s MODEL [flags]"
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="A run folder, a checkpoint or an ONNX file.")
    add("--all", action="store_true", help="Rank a run's best, final and numbered models.")
    add(
        "--opponent",
        type=Path,
        metavar="MODEL",
        help="Play against this model in a game of two teams, with the sides swapped half-way.",
    )
    add(
        "--episodes",
        type=positive_int,
        default=100,
        metavar="N",
        help="Per behaviour, or the games of a match. Default: 100.",
    )
    add("--deterministic", action="store_true", help="Take the likeliest actions.")
    add("--json", action="store_true", help="Print the result as JSON.")
    add("--video", type=Path, metavar="FILE", help="Record a .gif or an .mp4. Not for Unity games.")
    add_encoder_flag(parser)
    add_game_flags(parser)
    return parser
