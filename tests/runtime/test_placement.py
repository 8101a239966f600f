import re

import pytest
import torch

from tests.support.runs import SAC, config
from tiltyard.errors import SettingsError
from tiltyard.kernels.threads import ThreadPool
from tiltyard.networks.devices import acting_device
from tiltyard.runtime import placement
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.run import TorchSettings
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

DENSE = BehaviorSpec((ObservationSpec("state", (8,)),), ActionSpec(2, (3,)))
SEEING = BehaviorSpec((ObservationSpec("eye", (3, 20, 20), is_uint8=True),), ActionSpec(2))
LARGE = {"network_settings": {"hidden_units": 512}, "hyperparameters": {"batch_size": 2048}}


def choose(spec, behavior=None, may_measure=False, **flags):
    settings = BehaviorSettings(**behavior or {})
    return placement.choose_placement(
        "B",
        spec,
        settings,
        TorchSettings(**flags),
        ThreadPool(1),
        is_seeded=not may_measure,
        learners=1,
    )


def test_dense_networks_are_fused_unless_torch_is_asked_for():
    assert str(choose(DENSE, cpu=True)[0]) == "learns on cpu (fused) and acts on cpu (fused)"
    assert choose(DENSE, {"trainer_type": "poca"}, cpu=True)[0].learns_fused
    remembering = {"trainer_type": "poca", "network_settings": {"memory": {}}}
    assert not choose(DENSE, remembering, cpu=True)[0].learns_fused
    assert "fused" not in str(choose(DENSE, cpu=True, backend="torch")[0])


def test_only_ppo_learns_from_images_on_the_fused_back_end():
    assert str(choose(SEEING, cpu=True)[0]) == "learns on cpu (fused) and acts on cpu (fused)"
    assert "fused" not in str(choose(SEEING, cpu=True, backend="torch")[0])
    assert str(choose(SEEING, SAC, cpu=True)[0]) == "learns on cpu (torch) and acts on cpu (fused)"
    with pytest.raises(SettingsError, match=r"needs more.*--backend auto"):
        choose(SEEING, SAC, backend="fused")


@pytest.mark.parametrize(
    ("spec", "behavior", "learning", "acting"),
    [
        (DENSE, {}, "cpu", "cpu"),
        (DENSE, LARGE, "cpu:0", "cpu"),
        (SEEING, {}, "cpu:0", "cpu"),
        (SEEING, {"network_settings": {"vis_encode_type": "resnet"}}, "cpu:0", "cpu:0"),
    ],
)
def test_the_rule_gives_a_gpu_only_heavy_work(monkeypatch, spec, behavior, learning, acting):
    monkeypatch.setattr(placement, "best_gpu", lambda: "cpu:0")  # another device, to torch

    chosen, _ = choose(spec, behavior)

    assert (chosen.learning, chosen.acting) == (learning, acting)


@pytest.mark.parametrize("spec", [DENSE, SEEING], ids=["dense", "images"])
@pytest.mark.parametrize(
    "behavior",
    [{}, {"trainer_type": "sac", "network_settings": {"memory": {}}}],
    ids=["ppo", "sac"],
)
def test_a_measurement_takes_the_faster_device_and_says_so(monkeypatch, spec, behavior):
    monkeypatch.setattr(placement, "best_gpu", lambda: "cpu:0")  # another device, to torch

    chosen, reason = choose(spec, behavior, may_measure=True)

    learning, acting = re.findall(r"(\d+\.\d+)\D+(\d+\.\d+)", reason)
    for device, times in [(chosen.learning, learning), (chosen.acting, acting)]:
        by_device = dict(zip(["cpu", "cpu:0"], map(float, times), strict=True))
        assert by_device[device] == min(by_device.values()) > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose CUDA does not work")
@pytest.mark.parametrize("seed", [-1, 1], ids=["measured", "seeded"])
def test_a_gpu_that_is_available_but_unusable_leaves_the_run_on_the_cpu(
    results, monkeypatch, caplog, seed
):
    caplog.set_level("INFO", "tiltyard")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    results.train(config({"max_steps": 300}), "scene:grid", seed=seed)

    assert re.search(r"learns on cpu .* as a trial on cuda failed: \w", caplog.text)
    assert results.checkpoint("Grid").state["version"] == 1
    assert acting_device("cuda").type == "cpu"


def test_the_cpu_flag_keeps_cuda_untouched(results, monkeypatch):
    def touched(*_):
        raise AssertionError("CUDA was touched")

    for name in ("is_available", "device_count", "init", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, touched)

    results.train(
        config({"max_steps": 300}, torch_settings={"device": "cuda"}), "scene:grid", cpu=True
    )

    assert results.checkpoint("Grid").state["version"] == 1


@pytest.mark.parametrize("flags", [{"device": "cuda:99"}, {"device": "abacus"}])
def test_an_absent_gpu_is_a_clear_error(results, flags):
    with pytest.raises(SettingsError, match=r"The device .* cannot be used: .* or use --cpu"):
        results.train(config(), **flags)
