"""The LSTM, over sequences of uneven length."""

import numpy as np
import torch
from torch import Generator, Tensor, nn

from tiltyard.networks.layers import xavier_bound
from tiltyard.specs import Array

# Added to a gate, this makes its sigmoid exactly 0 or 1 in float32.
_SATURATED = 1e4


class LSTM(nn.Module):
    """One layer with torch's gate order (input, forget, cell, output). Memory is [h | c]."""

    def __init__(self, inputs: int, memory_size: int, generator: Generator) -> None:
        super().__init__()
        self.units = units = memory_size // 2

        def gate_weights(width: int) -> nn.Parameter:
            bound = xavier_bound(width, units)
            weights = torch.empty(4 * units, width).uniform_(-bound, bound, generator=generator)
            return nn.Parameter(weights)

        def gate_biases() -> nn.Parameter:
            return nn.Parameter(torch.tensor([0.0, 1.0, 0.0, 0.0]).repeat_interleave(units))

        self.weight_ih, self.weight_hh = gate_weights(inputs), gate_weights(units)
        self.bias_ih, self.bias_hh = gate_biases(), gate_biases()

    def forward(
        self, values: Tensor, memory: Tensor | None, lengths: Array | None
    ) -> tuple[Tensor, Tensor]:
        """The output for each row, and the memory after each sequence's last row."""
        sequences = len(values if lengths is None else lengths)
        if memory is None:
            memory = values.new_zeros(sequences, 2 * self.units)
        hidden, cell = memory.chunk(2, dim=1)
        if lengths is None or sequences == len(values):
            hidden, cell = torch.lstm_cell(
                values, (hidden, cell), self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
            )
            return hidden, torch.cat([hidden, cell], dim=1)
        return self._unroll(values, hidden, cell, lengths)

    def _unroll(
        self, values: Tensor, hidden: Tensor, cell: Tensor, lengths: Array
    ) -> tuple[Tensor, Tensor]:
        # Torch's fused kernel needs a full [time, sequence] grid. One more input marks the
        # grid's empty places, where it shuts the input gate and opens the forget gate. So each
        # cell state arrives at the end of the grid just as its sequence left it.
        sequences, steps, width = len(lengths), int(lengths.max()), values.shape[1]
        ends = lengths.cumsum()
        sequence = np.repeat(np.arange(sequences), lengths)
        step = np.arange(len(values)) - (ends - lengths)[sequence]
        place = torch.as_tensor(step * sequences + sequence, device=values.device)

        grid = values.new_zeros(steps * sequences, width + 1)
        grid[:, width] = 1
        grid.index_copy_(0, place, nn.functional.pad(values, (0, 1)))
        hold = values.new_tensor([-_SATURATED, _SATURATED, 0, 0]).repeat_interleave(self.units)
        weight_ih = torch.cat([self.weight_ih, hold[:, None]], dim=1)
        outputs, _, cell = torch.lstm(
            grid.view(steps, sequences, width + 1),
            (hidden[None].contiguous(), cell[None].contiguous()),
            (weight_ih, self.weight_hh, self.bias_ih, self.bias_hh),
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=False,
        )
        outputs = outputs.reshape(steps * sequences, self.units).index_select(0, place)
        return outputs, torch.cat([outputs[torch.as_tensor(ends - 1)], cell[0]], dim=1)
