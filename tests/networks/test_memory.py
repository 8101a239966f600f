import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.support.specs import perturb, seeded
from tiltyard.networks.memory import LSTM


@given(st.lists(st.integers(1, 64), min_size=1, max_size=5))
def test_uneven_sequences_equal_torchs_lstm_run_on_each_alone(lengths):
    lstm, reference = LSTM(5, 8, seeded()), torch.nn.LSTM(5, 4)
    perturb(lstm, scale=0.3)
    reference.load_state_dict({f"{name}_l0": value for name, value in lstm.state_dict().items()})
    values = torch.randn(sum(lengths), 5, generator=seeded(1))
    start = torch.randn(len(lengths), 8, generator=seeded(2))

    with torch.no_grad():
        outputs, memories = lstm(values, start, np.array(lengths))

    for index, rows in enumerate(values.split(lengths)):
        expected, state = reference(rows, start[index, None].chunk(2, dim=1))
        assert_close(outputs.split(lengths)[index], expected, atol=1e-4, rtol=1e-4)
        assert_close(memories[index, None], torch.cat(state, dim=1), atol=1e-4, rtol=1e-4)


def test_a_fresh_lstm_forgets_slowly_and_no_memory_means_zeros():
    lstm = LSTM(1, 2, seeded())

    _, memory = lstm(torch.zeros(1, 1), torch.tensor([[0.0, 1.0]]), None)

    assert_close(memory[0, 1], torch.tensor(2.0).sigmoid())
    assert_close(lstm(torch.ones(1, 1), None, None), lstm(torch.ones(1, 1), 0 * memory, None))
