"""MA-POCA (Cohen et al. 2022): PPO's actor, judged against what its groupmates did."""

from functools import partial

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.algorithms.on_policy import Descend, OnPolicy
from tiltyard.algorithms.sweep import observe
from tiltyard.backends.autograd.poca import TorchPOCA
from tiltyard.backends.models import POCAModel
from tiltyard.backends.seam import Groups, Sequences
from tiltyard.experience.group_buffer import GroupBuffer
from tiltyard.experience.mates import NO_MATE
from tiltyard.maths.actions import flat_actions
from tiltyard.metrics import tags
from tiltyard.specs import Array


class POCA(OnPolicy[POCAModel, GroupBuffer]):
    def __init__(self, setup: Setup) -> None:
        model = POCAModel(
            setup.spec,
            setup.settings.network_settings,
            len(setup.settings.reward_signals.in_use),
            setup.torch_generator(),
            setup.compute.device,
        )
        super().__init__(setup, model, GroupBuffer)
        self._backend = TorchPOCA(model, setup.compute.lanes)

    def _prepare(self, epsilon: float, beta: float, rate: float) -> Descend:
        self._note_largest_group()
        estimates = self._estimates(
            lambda *sequences: self._backend.estimates(self._groups(*sequences)),
            [2, len(self._signals.names)],
        )
        values, baselines = estimates[:, 0].copy(), estimates[:, 1]
        self._report_means(tags.value_estimate, values)
        self._report_means(tags.baseline_estimate, baselines)
        returns = values + self._advantages(values, np.ones(len(values), np.float32))
        advantage = self._normalized(returns - baselines)

        def differentiate(starts: Array) -> None:
            batch = self._batch(starts, advantage, returns)
            rows, lengths = self.buffer.unroll(starts)
            groups = self._groups(rows, batch.critic_memory, lengths)
            self._backend.gradient(batch, groups, baselines[rows], epsilon, beta)

        return partial(self._step_by_step, differentiate, rate)

    def _take_losses(self) -> dict[str, float]:
        names = tags.POLICY_LOSS, tags.VALUE_LOSS, tags.BASELINE_LOSS
        return dict(zip(names, self._backend.take_losses(), strict=True))

    def _groups(self, rows: Array, memory: Array | None, lengths: Array | None) -> Groups:
        context, normalizer = self.buffer.context, self._setup.normalizer
        places = self.buffer.mates[rows]
        is_mate = places != NO_MATE
        seen, places[is_mate] = np.unique(places[is_mate], return_inverse=True)
        own, theirs = (
            observe(self.buffer.rows, rows, normalizer),
            observe(context, seen, normalizer),
        )
        observations = [np.concatenate(pair) for pair in zip(own, theirs, strict=True)]
        actions = flat_actions(
            context["continuous"][seen], context["discrete"][seen], self._setup.spec.actions
        )
        places = np.ascontiguousarray(places[:, is_mate.any(axis=0)])
        return Groups(Sequences(observations, memory, lengths), actions, places)

    def _note_largest_group(self) -> None:
        peers, mates = self._setup.peers, self.buffer.mates[: len(self.buffer)]
        sizes = np.zeros(peers.size, np.int64)
        sizes[peers.rank] = 1 + np.count_nonzero(mates != NO_MATE, axis=1).max(initial=0)
        self.model.critic.largest_group.clamp_(min=int(peers.total(sizes).max()))
