import numpy as np
import pytest

from tiltyard.mlagents_envs.base_env import (
    ActionSpec,
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    DimensionProperty,
    ObservationSpec,
    ObservationType,
    TerminalSteps,
)


def test_a_kind_of_action_that_is_left_out_has_no_columns():
    action = ActionTuple(discrete=np.array([[1.0], [2.0]]))
    assert (action.continuous.shape, action.discrete.dtype) == ((2, 0), np.int32)

    action.add_continuous(np.ones((2, 3)))

    assert (action.continuous.dtype, action.discrete.tolist()) == (np.float32, [[1], [2]])


def test_random_actions_follow_numpys_seed_and_cover_each_branch():
    spec = ActionSpec.create_hybrid(1, (3, 2))
    np.random.seed(0)

    action = spec.random_action(100)

    assert action.continuous[0, 0] == pytest.approx(2 * 0.5488135 - 1)  # numpy's first draw
    assert [set(branch) for branch in action.discrete.T] == [{0, 1, 2}, {0, 1}]
    assert not (spec.is_continuous() or spec.is_discrete())  # noqa: PT018


@pytest.mark.parametrize("kind", [DecisionSteps, TerminalSteps])
def test_empty_steps_keep_their_shapes_and_hold_no_agent(kind):
    sensor = ObservationSpec((4,), (DimensionProperty.NONE,), ObservationType.DEFAULT, "rays")

    steps = kind.empty(BehaviorSpec([sensor], ActionSpec.create_continuous(1)))

    assert (len(steps), steps.obs[0].shape, 3 in steps) == (0, (0, 4), False)
    with pytest.raises(KeyError, match="no agent 3"):
        steps[3]
