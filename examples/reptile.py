"""Reptile (Nichol et al. 2018) over two games: weights from which a third is quickly learned.

    python examples/reptile.py FIRST_BUILD SECOND_BUILD UNSEEN_BUILD

The builds need the same behaviour names, sensors and actions. Without any, the games are the
built-in ball under three kinds of gravity.
"""

import statistics
import sys

import tiltyard

CONFIG = {
    "default_settings": {
        "hyperparameters": {
            "batch_size": 64,
            "buffer_size": 1024,
            "learning_rate_schedule": "constant",  # the rounds below anneal it
        },
        "network_settings": {"hidden_units": 64, "normalize": True},
        "max_steps": 10**9,
    }
}
BALLS = [{"env": "scene:ball", "environment_parameters": {"gravity": g}} for g in (6, 14, 20)]
META_STEP = 0.7


def annealed(first, last, progress):
    return first + (last - first) * progress


def meta_learn(tasks, rounds, steps):
    with tiltyard.Trainer(CONFIG, run_id="reptile", force=True, seed=0) as trainer:
        trainer.set_env(**tasks[0])
        meta = trainer.get_weights()
        for number in range(rounds):
            progress = number / rounds
            trainer.set_env(**tasks[number % len(tasks)])
            trainer.set_weights(meta)
            trainer.set_hyperparameters(
                learning_rate=annealed(1e-3, 2e-4, progress),
                beta=annealed(5e-3, 1e-4, progress),
                epsilon=annealed(0.2, 0.1, progress),
            )
            trainer.learn(steps)
            for behavior, adapted in trainer.get_weights().items():
                for name, weights in meta[behavior].items():
                    weights += META_STEP * (adapted[name] - weights)
    return meta


def reward_after_adapting(task, steps, weights=None):
    with tiltyard.Trainer(CONFIG, run_id="reptile-test", force=True, seed=1) as trainer:
        trainer.set_env(**task)
        if weights:
            trainer.set_weights(weights)
        rewards = trainer.learn(steps).mean_rewards
    if None in rewards.values():
        sys.exit(f"No episode ended within {steps:,} steps. Raise `steps`.")
    return statistics.mean(rewards.values())


def main(*builds, rounds=16, steps=5000):
    if len(builds) == 1:
        sys.exit(__doc__)
    *seen, unseen = [{"env": build} for build in builds] or BALLS
    from_scratch = reward_after_adapting(unseen, steps)
    from_meta = reward_after_adapting(unseen, steps, meta_learn(seen, rounds, steps))
    print(f"Mean reward after {steps:,} steps in the unseen game:")
    print(f"  {from_meta:.2f} from Reptile's weights, {from_scratch:.2f} from scratch")
    return from_meta, from_scratch


if __name__ == "__main__":
    main(*sys.argv[1:])
