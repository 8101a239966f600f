"""Elo's ratings."""


def elo_change(own: float, opponent: float, result: float) -> float:
    """`result` is 1, 0.5 or 0. As in ML-Agents, one game moves a rating by less than a point."""
    return float(result - 1 / (1 + 10 ** ((opponent - own) / 400)))
