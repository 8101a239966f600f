"""From the path that a user gave to the file that runs."""

import re
from collections.abc import Iterator
from pathlib import Path

from tiltyard.errors import GameError
from tiltyard.settings.section import local_path


def find_executable(env_path: str, platform: str) -> Path:
    """`platform` is a value of `sys.platform`. The path may have any system's suffix, or none."""
    given = local_path(env_path.strip()).expanduser().absolute()
    stem = Path(re.sub(r"\.(app|exe|x86_64|x86)$", "", str(given)))
    for candidate in (*_candidates(stem, platform), given):
        if candidate.is_file():
            return candidate
    suffix = {"win32": ".exe", "darwin": ".app"}.get(platform, ".x86_64")
    folder = given if given.is_dir() else given.parent
    builds = sorted(p for p in folder.glob("*") if p.suffix in (".app", ".exe", ".x86_64"))
    nearby = f" These builds are near it: {', '.join(map(str, builds[:5]))}." if builds else ""
    raise GameError(
        f"There is no build at {env_path!r}: {stem}{suffix} does not exist.{nearby} Give --env "
        "the path of a player built for this system, or leave it out to train in the Editor."
    )


def _candidates(stem: Path, platform: str) -> Iterator[Path]:
    if platform == "win32":
        yield Path(f"{stem}.exe")
        yield from sorted(p for p in stem.glob("*.exe") if "UnityCrashHandler" not in p.name)
    elif platform == "darwin":
        programs = Path(f"{stem}.app", "Contents", "MacOS")
        yield programs / stem.name
        yield from sorted(programs.glob("*"))
    else:
        yield from (Path(f"{stem}.x86_64"), Path(f"{stem}.x86"), stem)
