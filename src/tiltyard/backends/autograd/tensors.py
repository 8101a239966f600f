"""Between the seam's arrays and autograd."""

import torch
from torch import Tensor

from tiltyard.backends.seam import Sequences
from tiltyard.networks.inputs import Inputs
from tiltyard.networks.network import Network
from tiltyard.specs import Array


def tensor(array: Array, device: torch.device) -> Tensor:
    if device.type == "cuda":  # from pinned memory, the copy overlaps the work already queued
        return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
    return torch.from_numpy(array).to(device)


def inputs_of(sequences: Sequences, device: torch.device) -> Inputs:
    observations = [tensor(values, device) for values in sequences.observations]
    return with_memory(Inputs(observations, None, sequences.lengths), sequences.memory)


def with_memory(inputs: Inputs, memory: Array | None) -> Inputs:
    device = inputs.observations[0].device
    return inputs._replace(memory=None if memory is None else tensor(memory, device))


def evaluate(
    network: Network, sequences: Sequences, device: torch.device
) -> tuple[Array, Array | None]:
    with torch.inference_mode():
        output, memory = network(inputs_of(sequences, device))
    return output.cpu().numpy(), None if memory is None else memory.cpu().numpy()


def take_cores(cores: int) -> None:
    """For this thread's torch operations. Networks of this size gain nothing beyond eight."""
    torch.set_num_threads(min(max(cores, 1), 8))
