"""Which devices this machine has."""

import torch

from tiltyard.errors import SettingsError
from tiltyard.settings.computing import Backend, TorchSettings


def best_gpu() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def require_device(settings: TorchSettings) -> None:
    name = settings.named_device
    if name is None:
        return
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        asker = "--multi-gpu needs CUDA, which" if settings.multi_gpu else f"The device {name!r}"
        raise SettingsError(
            f"{asker} cannot be used: {reason}. Install a PyTorch build for it, or use --cpu."
        ) from error
    if settings.backend is Backend.FUSED and name != "cpu":
        raise SettingsError(
            f"The fused back end runs on the CPU only, but the device is {name!r}. "
            "Use --backend auto, or --cpu."
        )


def learner_device(name: str, local_rank: int) -> torch.device:
    """The learners of one machine take its GPUs in turn, from the one that is named."""
    device = torch.device(name)
    if device.type != "cuda":
        return device
    index, count = (device.index or 0) + local_rank, torch.cuda.device_count()
    if index >= count:
        raise SettingsError(
            f"Learner {local_rank} of this machine needs cuda:{index}, but it has {count} GPUs. "
            "Start no more learners than that, or use --cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def acting_device(name: str) -> torch.device:
    """A collector on a machine without the GPU acts on its CPU."""
    is_here = name == "cpu" or best_gpu() == torch.device(name).type
    return torch.device(name if is_here else "cpu")
