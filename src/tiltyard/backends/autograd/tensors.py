"""Between the seam's arrays and autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tiltyard.backends.seam import Sequences
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.inputs import Inputs
from tiltyard.networks.network import Network
from tiltyard.specs import Array


def tensor(array: Array, device: torch.device) -> Tensor:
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


def write_gradient(loss: Tensor, parameters: Sequence[Tensor], flat: FlatParameters) -> None:
    """Set these parameters' part of the flat gradient, and leave the rest alone."""
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    torch._foreach_copy_([flat.gradient_of(parameter) for parameter in parameters], gradients)
