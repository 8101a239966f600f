import json

from tiltyard.metrics.timers import Timers


def test_gradient_steps_count_within_their_update():
    timers = Timers()
    timers.add("update", 5.0)
    timers.add("gradient_step", 1.0, count=30)
    timers.add("gradient_step", 2.0, count=60)

    nodes = timers.tree()["children"]

    step = {"total": 3.0, "count": 90, "self": 3.0}
    assert nodes["update"] == {
        "total": 5.0,
        "count": 1,
        "self": 2.0,
        "children": {"gradient_step": step},
    }
    assert nodes["environment"] == {"total": 0.0, "count": 0, "self": 0.0}


def test_figures_from_a_collector_are_merged_once():
    collector, coordinator = Timers(), Timers()
    for _ in range(2):
        collector.add("acting", 100.0, count=4)
        coordinator.merge(collector.drain())

    tree = coordinator.tree()

    assert (tree["children"]["acting"]["total"], collector.drain()) == (200.0, {})
    assert tree["children"]["acting"]["count"] == 8
    assert tree["children"]["acting"]["is_parallel"]
    assert tree["self"] == 0.0


def test_a_gauge_keeps_its_range_and_stays_valid_json():
    timers = Timers()
    for value in (2.0, 9.0, float("nan"), 4.0):
        timers.set_gauge("reward", value)

    tree = json.loads(json.dumps(timers.tree(), allow_nan=False))

    assert tree["gauges"] == {"reward": {"value": 4.0, "min": 2.0, "max": 9.0, "count": 3}}
