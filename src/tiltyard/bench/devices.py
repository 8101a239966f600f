"""Asking whether a device can be used. A process of its own keeps it out of the benchmark's."""

import json
import sys
from pathlib import Path

from tiltyard.errors import SettingsError
from tiltyard.settings.computing import TorchSettings


def why_unavailable(device: str, learners: int) -> str | None:
    import torch

    from tiltyard.backends.devices import learner_device, require_device

    try:
        require_device(TorchSettings(device=device))
        if torch.device(device).type == "cuda":
            learner_device(device, learners - 1)
    except SettingsError as error:
        return str(error)
    return None


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(why_unavailable(sys.argv[1], int(sys.argv[2]))))
