"""Making a script's own `wandb.init(sync_tensorboard=True)` read our event files.

W&B learns of a folder by patching TensorBoard's writer classes, which we do not use. It then reads
only the files that have this machine's name right after their time.
"""

import logging
import socket
import sys
from functools import cache
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


def host_in_name() -> str:
    """Empty unless W&B needs it, since run folders get shared."""
    return f"{socket.gethostname()}." if _syncing_run() else ""


def announce(directory: Path) -> None:
    if run := _syncing_run():
        try:
            _announce_once(run.dir, directory.absolute())
        except Exception as error:  # the method is not a public one
            logger.warning("sync_tensorboard does not work (%r). Use --track wandb.", error)


@cache
def _announce_once(_wandb_folder: str, directory: Path) -> None:
    """W&B would read a folder once for each time that it is told."""
    _syncing_run()._tensorboard_callback(str(directory), root_logdir=str(directory.parent))


def _syncing_run() -> Any:
    wandb: Any = sys.modules.get("wandb")
    return wandb.run if getattr(wandb, "patched", {}).get("tensorboard") else None
