"""What `tiltyard eval` prints: returns, a match or a ranking, as text or as data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiltyard.cli.tables import aligned, filled_columns, with_interval
from tiltyard.evaluation.episodes import EvaluationResult
from tiltyard.evaluation.estimates import Estimate
from tiltyard.evaluation.match import MatchResult, Side
from tiltyard.evaluation.ranking import Entry, Ranking
from tiltyard.metrics.console import one_line


def returns_as_data(score: EvaluationResult) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for name, estimate in (("return", score.own_return), ("group_return", score.group_return)):
        if estimate is not None:
            data |= {f"mean_{name}": estimate.mean, f"{name}_interval": estimate.interval}
    if score.opponents:
        data |= {"played_itself": score.model in score.opponents, "note": _about_opponents(score)}
    return data | {
        "mean_length": score.mean_length,
        "episodes": score.episodes,
        "model": str(score.model),
    }


def returns_as_text(behavior: str, score: EvaluationResult) -> str:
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


def match_as_data(model: Path, opponent: Path, match: MatchResult) -> dict[str, Any]:
    return match._asdict() | {
        "sides": [side._asdict() for side in match.sides],
        "games": match.games,
        "score": match.score,
        "score_interval": match.interval,
        "model": str(model),
        "opponent": str(opponent),
    }


def match_as_text(model: Path, opponent: Path, match: MatchResult) -> str:
    rows = [("", "Wins", "Draws", "Losses")]
    sides: dict[str, Side | MatchResult] = {
        f"As team {side.team} ({', '.join(side.behaviors)})": side for side in match.sides
    }
    for name, each in (*sides.items(), ("In all", match)):
        rows.append((one_line(name), f"{each.wins:,}", f"{each.draws:,}", f"{each.losses:,}"))
    low, high = match.interval
    verdict = "Neither is clearly stronger. More --episodes narrow the interval."
    if not low <= 0.5 <= high:
        verdict = one_line(f"{model if low > 0.5 else opponent} is stronger.")
    lines = [
        one_line(f"{model} against {opponent}: {match.games:,} games"),
        *aligned(rows),
        f"Score {match.score:.1%} (95% interval {low:.1%} to {high:.1%}); a draw is half a win",
        verdict,
    ]
    return "\n  ".join(lines)


def ranking_as_data(ranking: Ranking) -> list[dict[str, Any]]:
    def as_data(entry: Entry) -> dict[str, Any]:
        (file, step, copies), result = entry
        if isinstance(result, MatchResult):
            assert ranking.opponent
            data = match_as_data(file, ranking.opponent, result)
        else:
            data = returns_as_data(result)
        return data | {"step": step, "copies": [*map(str, copies)]}

    return [*map(as_data, ranking.entries)]


def ranking_as_text(behavior: str, ranking: Ranking) -> str:
    title = f"{behavior}, against {ranking.opponent}" if ranking.opponent else behavior
    rows = [dict(_cells(entry)) for entry in ranking.entries]
    table = filled_columns([[*rows[0]], *([*row.values()] for row in rows)])
    lines = [one_line(f"{title}, with the best first and 95% intervals"), *aligned(table)]
    first, rivals = ranking.entries[0], [entry.candidate.file.name for entry in ranking.rivals]
    if isinstance(first.result, EvaluationResult) and first.result.opponents:
        lines.append("The game has teams. If they compete, rank the models with --opponent.")
    elif rivals:
        lines.append(
            one_line(f"{first.candidate.file.name} is not clearly ahead of {', '.join(rivals)}.")
            + " More --episodes narrow the intervals."
        )
    return "\n  ".join(lines)


def _cells(entry: Entry) -> Iterator[tuple[str, str | None]]:
    (file, step, copies), result = entry
    yield "Model", one_line(str(file))
    yield "Step", f"{step:,}" if step else None
    if isinstance(result, MatchResult):
        yield "Score", with_interval(entry.value, entry.interval, ".1%")
        yield from zip(("Wins", "Draws", "Losses"), (f"{n:,}" for n in result[:3]), strict=True)
    else:
        yield "Mean return", with_interval(entry.value, entry.interval)
        yield "From the group", f"{result.group_return.mean:.3f}" if result.group_return else None
        yield "Episodes", f"{result.episodes:,}"
    yield "Same as", one_line(", ".join(copy.name for copy in copies))


def _about_opponents(score: EvaluationResult) -> str:
    others = ["itself" if model == score.model else str(model) for model in score.opponents]
    return (
        f"The model played against {' and '.join(others)}. Where one side's win is the other's "
        "loss, the return stays level however well both play. Judge it against another model, "
        "with --opponent."
    )


def _in_words(estimate: Estimate) -> str:
    if estimate.interval is None:
        return f"{estimate.mean:.3f}"
    low, high = estimate.interval
    return f"{estimate.mean:.3f} (95% interval {low:.3f} to {high:.3f})"
