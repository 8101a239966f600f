"""The likely causes when a game never sends a first step."""

_AGENTS = (
    "The scene has an active Agent whose Behavior Type is Default, not Heuristic Only or "
    "Inference Only.",
    "That agent asks for decisions: it has a Decision Requester, or calls RequestDecision.",
)
_PROXY = "No http_proxy variable is set for the game, or no_proxy lists localhost."
_PATIENCE = "If the game only needs longer to start, raise --timeout-wait."


def for_editor(port: int) -> str:
    return _checklist(
        "You pressed Play after starting tiltyard; the Editor calls only once. "
        "To train a build instead, name it with --env.",
        *_AGENTS,
        f"In Project Settings > ML-Agents, Connect to Trainer is on and the port is {port} "
        "(--editor-port changes ours).",
        "The Editor's Console shows no errors.",
        _PROXY,
        _PATIENCE,
    )


def for_attached(port: int) -> str:
    return _checklist(
        f"The player was started after tiltyard, with --mlagents-port {port}.",
        "The player's localhost leads here. Unity dials nothing else, so a container needs the "
        "host's network or a forwarded port, and --listen must cover the address that it reaches.",
        *_AGENTS,
        _PROXY,
        _PATIENCE,
    )


def for_build() -> str:
    return _checklist(
        "The build is complete, with its _Data folder, and is for this system.",
        "The training scene is the first in the build's scene list.",
        *_AGENTS,
        "On a machine without a display, you gave --no-graphics, or --xvfb for cameras.",
        _PATIENCE,
    )


def _checklist(*items: str) -> str:
    return "Check the following:\n" + "\n".join(f"  - {item}" for item in items)
