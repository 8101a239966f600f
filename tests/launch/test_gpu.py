"""Whole runs on a CUDA GPU. Without one, all are skipped."""

import pytest
import torch

from tests.support.demos import everything
from tests.support.runs import SAC, Results, config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

APPO, POCA = {"trainer_type": "appo"}, {"trainer_type": "poca"}
DSAC = {"trainer_type": "dsac", "hyperparameters": {"buffer_size": 5000, "steps_per_update": 20}}
RESNET = {"network_settings": {"vis_encode_type": "resnet"}}
MEMORY = {"network_settings": {"memory": {"sequence_length": 4, "memory_size": 8}}}
SELF_PLAY = {"self_play": {"save_steps": 300, "team_change": 700, "swap_steps": 200}}
TRAINERS = {"ppo": {}, "sac": SAC, "appo": APPO, "dsac": DSAC, "poca": POCA}
RUNS = {
    "ppo": ("crawler", {}),
    "ppo-camera": ("grid", {}),
    "ppo-memory": ("hallway", MEMORY),
    "ppo-self-play": ("duel", SELF_PLAY),
    "sac": ("ball", SAC),
    "sac-memory": ("hallway", SAC | MEMORY),
    "dsac": ("ball", DSAC),
    "dsac-branches": ("push", DSAC),
    "dsac-camera": ("grid", DSAC),
    "poca": ("team", POCA),
    "poca-memory": ("team", POCA | MEMORY),
}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("scene", ["ball", "grid"])
def test_a_gpu_trains_to_a_model_that_the_cpu_resumes_and_back(results, trainer, scene):
    source = config(TRAINERS[trainer], RESNET)

    results.train(source, f"scene:{scene}", device="cuda")
    results.train(source, f"scene:{scene}", cpu=True, resume=True, max_steps=2000)
    results.train(source, f"scene:{scene}", device="cuda", resume=True, max_steps=2800)

    assert results.checkpoint(scene.capitalize()).step >= 2800


@pytest.mark.parametrize("run", RUNS)
def test_a_gpu_learns_what_the_cpu_does(tmp_path, run):
    scene, changes = RUNS[run]
    source, weights = config(changes, {"max_steps": 800}), {}
    unlearned = config(changes, {"max_steps": 800, "hyperparameters": {"learning_rate": 0}})

    for name, settings, device in (
        ("start", unlearned, "cpu"),
        ("cpu", source, "cpu"),
        ("cuda", source, "cuda"),
    ):
        results = Results(tmp_path / name)
        results.train(settings, f"scene:{scene}", device=device)
        tensors = results.checkpoint(scene.capitalize()).state["weights"].values()
        weights[name] = torch.cat([each.flatten() for each in tensors])

    assert weights["cuda"].dist(weights["cpu"]) < 0.3 * weights["cpu"].dist(weights["start"])


@pytest.mark.parametrize("trainer", ["ppo", "sac", "dsac", "poca"])
@pytest.mark.parametrize("scene", ["ball", "grid"])
def test_every_reward_signal_and_cloning_learn_on_a_gpu(results, tmp_path, trainer, scene):
    source = config(TRAINERS[trainer], everything(tmp_path, scene))

    results.train(source, f"scene:{scene}", device="cuda")

    for loss in ("GAIL Loss", "Curiosity Forward Loss", "RND Loss", "Pretraining Loss"):
        assert results.column(f"Losses/{loss}", scene.capitalize())[-1] > 0


@pytest.mark.parametrize(
    ("seed", "told"), [(1, "learns on cuda"), (-1, " on cuda, and 16 decisions")]
)
def test_a_heavy_network_takes_the_gpu_or_times_it_unasked(results, caplog, seed, told):
    caplog.set_level("INFO", "tiltyard")

    results.train(config(RESNET), "scene:grid", seed=seed)

    assert told in caplog.text


def test_collector_processes_act_on_the_gpu(results):
    results.train(config(RESNET), "scene:grid", device="cuda", num_envs=2, num_collectors=2)

    assert results.checkpoint("Grid").step >= 1500


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_every_gpu_gets_a_learner(results, caplog):
    caplog.set_level("INFO", "tiltyard")

    results.train(config(), multi_gpu=True)

    assert "hold the same weights" in caplog.text
