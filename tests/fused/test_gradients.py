"""The fused back end against autograd, on the same flat memory."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from tests.support.experience import random_mates
from tests.support.learning import fused
from tests.support.specs import (
    action_specs,
    behaviors,
    network_settings,
    observation_specs,
    random_masks,
    random_observations,
    seeded,
)
from tiltyard.algorithms.dsac import DSAC, DSACBatch
from tiltyard.algorithms.on_policy import OnPolicyBatch, Scheduled
from tiltyard.algorithms.poca import POCA
from tiltyard.algorithms.ppo import PPO
from tiltyard.algorithms.sac import SAC, SACBatch
from tiltyard.experience.rollout import INTERRUPTED, TRAJECTORY, Rollout, observations_of
from tiltyard.fused import apart
from tiltyard.fused.conv_net import ConvNetActor, suits_conv_net
from tiltyard.kernels.actions import flat_actions
from tiltyard.kernels.threads import ThreadPool
from tiltyard.networks.devices import TorchActor
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.network import Actor
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.network import VisualEncoder
from tiltyard.specs import BehaviorSpec, ObservationSpec, Sequences


class EagerThreadPool(ThreadPool):
    """Uses every thread, however little the work."""

    def count_for(self, multiply_adds):
        return self.cores


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def shake(flat, seed, by=0.3):
    flat.values += by * torch.randn(flat.values.shape, generator=seeded(seed))


def random_choices(actions, allowed, rng):
    scores = rng.random(allowed.shape) + allowed
    edges = actions.branch_edges
    chosen = np.empty((len(allowed), len(actions.branches)), np.int32)
    for branch in range(len(actions.branches)):
        chosen[:, branch] = scores[:, edges[branch] : edges[branch + 1]].argmax(1)
    return chosen


def random_sequences(spec, settings, rows, rng):
    observations = random_observations(spec.observations, rows, rng)
    if not settings.memory:
        return Sequences(observations)
    lengths = np.diff([0, *np.flatnonzero(rng.random(rows - 1) < 0.3) + 1, rows])
    memory = normal(rng, len(lengths), settings.memory.memory_size)
    return Sequences(observations, memory, lengths)


def another(memory):
    return None if memory is None else 0.5 - memory


def behavior_of(trainer, network, signals, rows, **hyper):
    model = {"network_settings": network.replace(hidden_units=2, goal_conditioning_type="none")}
    streams = [("extrinsic", {}), ("rnd", model), ("curiosity", model)][:signals]
    settings = BehaviorSettings(
        trainer_type=trainer,
        hyperparameters={"batch_size": rows, "buffer_size": 1, **hyper},
        reward_signals=dict(streams),
    )
    return settings.replace(network_settings=network)


def assert_same_gradient(algorithm, reference, method, *arguments):
    flat = algorithm.model.flat
    ours, theirs = getattr(type(algorithm), method), getattr(reference, method)
    assert ours is not theirs
    flat.gradient.fill_(np.nan)  # each back end must write all of it
    theirs(algorithm, *arguments)
    expected, expected_losses = flat.gradient.numpy().copy(), algorithm.loss_sums.tolist()
    flat.gradient.fill_(np.nan)
    for _ in range(2):  # nothing may carry over from one minibatch to the next
        algorithm.loss_sums.zero_()
        ours(algorithm, *arguments)
        assert algorithm.loss_sums.tolist() == pytest.approx(expected_losses, rel=1e-3, abs=1e-4)
        tolerance = 2e-5 * max(np.abs(expected).max(), 1)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(flat.gradient.numpy(), expected, 1e-3, tolerance)


def assert_same(algorithm, reference, *arguments):
    assert_same_gradient(algorithm, reference, "gradient", *arguments)
    if reference is DSAC:  # which has no V
        return
    sequences = arguments[0].sequences
    both = algorithm.values(sequences), reference.values(algorithm, sequences)
    for ours, theirs in zip(*both, strict=True):
        if theirs is not None:
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


@examples(max_examples=100)
@given(
    behavior=behaviors(dense=True),
    rows=st.integers(1, 40),
    signals=st.integers(1, 3),
    shared=st.booleans(),
    cores=st.sampled_from([1, 2, 6]),
    seed=st.integers(0, 999),
)
def test_ppo_gradient_equals_autograds(behavior, rows, signals, shared, cores, seed):
    compare_ppo(behavior, rows, signals, shared, cores, seed)


@st.composite
def visual_behaviors(draw):
    encoder = draw(st.sampled_from(["simple", "nature_cnn", "match3"]))
    settings = draw(network_settings()).replace(memory=None, vis_encode_type=VisualEncoder(encoder))
    sensors = [
        replace(sensor, is_goal=sensor.is_goal and len(sensor.shape) == 1)
        for sensor in draw(observation_specs(settings))
        if len(sensor.shape) != 2
    ]
    goal = ObservationSpec("goal", (2,), is_goal=True)
    sensors += [goal] * (not sensors or draw(st.booleans()))
    return BehaviorSpec(tuple(sensors), draw(action_specs())), settings


@examples(max_examples=60)
@given(visual_behaviors(), st.integers(1, 20), st.sampled_from([1, 4]), st.integers(0, 999))
def test_ppo_gradient_equals_autograds_with_images_and_goals(behavior, rows, cores, seed):
    assert suits_conv_net(behavior[0].observations, behavior[1])
    compare_ppo(behavior, rows, 2, False, cores, seed, shaking=0.03)


@given(visual_behaviors(), st.booleans(), st.integers(0, 999))
def test_an_actor_with_images_and_goals_acts_alike_and_forgets_old_weights(
    behavior, squashed, seed
):
    spec, settings = behavior
    rng, ours = np.random.default_rng(seed), ConvNetActor(spec, settings, squashed)
    reference = TorchActor(spec, settings, squashed, "cpu")
    sequences = random_sequences(spec, settings, 5, rng)
    for version in range(2):
        weights = FlatParameters([Actor(spec, settings, seeded(version), squashed)]).values.numpy()
        ours.load(weights)
        reference.load(weights)
        for each in (sequences, random_sequences(spec, settings, 20, rng), sequences):
            np.testing.assert_allclose(ours(each)[0], reference(each)[0], 1e-4, 1e-5)


def compare_ppo(behavior, rows, signals, shared, cores, seed, shaking=0.3):
    spec, settings = behavior
    rng, actions = np.random.default_rng(seed), spec.actions
    thread_pool = EagerThreadPool(cores)
    keys = behavior_of("ppo", settings, signals, rows, shared_critic=shared)
    ppo = fused(keys, spec, seed, thread_pool)
    shake(ppo.model.flat, seed, shaking)
    allowed = random_masks(actions, rows, rng)
    sequences = random_sequences(spec, settings, rows, rng)
    batch = OnPolicyBatch(
        sequences,
        sequences.memory if shared else another(sequences.memory),
        allowed,
        normal(rng, rows, actions.continuous),
        random_choices(actions, allowed, rng),
        log_prob=0.5 * normal(rng, rows, actions.components) - 1,
        advantage=normal(rng, rows),
        returns=normal(rng, rows, signals),
    )

    assert_same(ppo, PPO, batch, Scheduled(epsilon=0.2, beta=0.05, learning_rate=0))
    thread_pool.close()


@examples(max_examples=60)
@given(
    behavior=behaviors(dense=True),
    width=st.sampled_from([8, 12, 40]),
    rows=st.integers(1, 30),
    mates=st.integers(0, 4),
    signals=st.integers(1, 3),
    cores=st.sampled_from([1, 2, 6]),
    seed=st.integers(0, 999),
)
def test_poca_gradient_equals_autograds(behavior, width, rows, mates, signals, cores, seed):
    spec, settings = behavior
    rng, thread_pool = np.random.default_rng(seed), EagerThreadPool(cores)
    settings = settings.replace(memory=None, hidden_units=(width, *settings.widths[1:]))
    with patch.multiple(apart, _LEAST_SHARD_WORK=1, _LEAST_SHARD_ROWS=1):
        poca = fused(behavior_of("poca", settings, signals, 30), spec, seed, thread_pool)
    shake(poca.model.flat, seed)
    poca.model.critic.largest_group.fill_(5)
    records = np.zeros(rows + 1, poca.buffer.rows.dtype)
    for column in (*observations_of(records), records["continuous"], records["log_prob"]):
        column[:] = normal(rng, *column.shape)
    records["allowed"] = random_masks(spec.actions, rows + 1, rng)
    records["discrete"] = random_choices(spec.actions, records["allowed"], rng)
    trajectories = np.zeros(1, TRAJECTORY)
    trajectories["steps"], trajectories["ending"] = rows, INTERRUPTED
    poca.absorb(Rollout(records, trajectories, random_mates(records, mates, rng)))

    starts, now = np.arange(rows), Scheduled(epsilon=0.2, beta=0.05, learning_rate=0)
    estimates, _ = POCA._values_and_baselines(poca, starts, None, None)
    found, _ = poca._values_and_baselines(starts, None, None)
    np.testing.assert_allclose(found, estimates, 1e-4, 1e-4)
    poca._advantage, poca._returns = normal(rng, rows), normal(rng, rows, signals)
    poca._baselines = estimates[:, 1] + 0.3 * normal(rng, rows, signals)  # half are clipped
    assert_same_gradient(poca, POCA, "_differentiate", rng.permutation(starts), now)
    thread_pool.close()


@examples(max_examples=100)
@given(
    behavior=behaviors(dense=True),
    rows=st.integers(1, 40),
    signals=st.integers(1, 3),
    cores=st.sampled_from([1, 2]),
    clamped=st.booleans(),
    seed=st.integers(0, 999),
)
def test_sac_gradient_equals_autograds(behavior, rows, signals, cores, clamped, seed):
    spec, settings = behavior
    rng, actions = np.random.default_rng(seed), spec.actions
    thread_pool = EagerThreadPool(cores)
    keys = behavior_of("sac", settings, signals, rows, init_entcoef=0.5)
    sac = fused(keys, spec, seed, thread_pool)
    model = sac.model
    shake(model.flat, seed)
    shake(model.target_flat, seed + 1)
    if clamped and actions.continuous:
        model.actor.head.bias.data[actions.continuous] = 2  # log sigma straddles its limit
    allowed = random_masks(actions, rows, rng)
    sequences = random_sequences(spec, settings, rows, rng)
    critic_memory, following_rows = another(sequences.memory), None
    following = random_sequences(spec, settings, rows, rng)
    if settings.memory:
        lengths = sequences.lengths + 1
        seen = random_sequences(spec, settings, lengths.sum(), rng).observations
        following = following._replace(observations=seen, memory=critic_memory, lengths=lengths)
        following_rows = np.delete(np.arange(lengths.sum()), np.cumsum(lengths) - lengths)
    batch = SACBatch(
        sequences,
        critic_memory,
        allowed,
        np.tanh(normal(rng, rows, actions.continuous)),
        random_choices(actions, allowed, rng),
        following=following,
        following_rows=following_rows,
        rewards=normal(rng, rows, signals),
        discounts=rng.random((rows, signals), np.float32),
        noise=normal(rng, rows, actions.continuous),
    )

    assert_same(sac, SAC, batch)
    thread_pool.close()


@examples(max_examples=60)
@given(
    behavior=behaviors(dense=True),
    rows=st.integers(1, 40),
    signals=st.integers(1, 3),
    width=st.sampled_from([3, 16, 37]),
    cores=st.sampled_from([1, 3]),
    seed=st.integers(0, 999),
)
def test_dsac_gradient_equals_autograds(behavior, rows, signals, width, cores, seed):
    spec, settings = behavior[0], behavior[1].replace(memory=None)
    rng, actions = np.random.default_rng(seed), spec.actions
    thread_pool = EagerThreadPool(cores)
    keys = behavior_of("dsac", settings, signals, rows, critic_hidden_units=width)
    dsac = fused(keys, spec, seed, thread_pool)
    shake(dsac.model.flat, seed)
    shake(dsac.model.target_flat, seed + 1)
    dsac.model.log_temperatures.data.uniform_(-0.3, 0, generator=seeded(seed))
    dsac.scales = 0.1 + rng.random(signals, np.float32)
    allowed = random_masks(actions, rows, rng)
    taken = np.tanh(normal(rng, rows, actions.continuous)), random_choices(actions, allowed, rng)
    batch = DSACBatch(
        random_observations(spec.observations, rows, rng),
        allowed,
        flat_actions(*taken, actions),
        normal(rng, rows, actions.continuous + actions.choices),
        normal(rng, rows, 1 + len(actions.branches)),
        rewards=2 * normal(rng, rows, signals),  # some targets pass the last atom
        discounts=rng.random((rows, signals), np.float32).round(1),
        next_observations=random_observations(spec.observations, rows, rng),
        next_allowed=random_masks(actions, rows, rng),
        next_noise=normal(rng, rows, actions.continuous + actions.choices),
    )

    assert_same(dsac, DSAC, batch)
    thread_pool.close()
