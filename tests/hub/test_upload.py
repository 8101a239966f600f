"""`tiltyard push`, with the real client."""

import json
import re
import sys

import onnx
import pytest
import yaml
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tests.support.ml_agents import STEP, write_run
from tiltyard.evaluation.curves import read_curves
from tiltyard.metrics import tags

REPO = "ada/ppo-Ball"
PUSH = ("push", "--repo-id", REPO, "--run-id", "first")
SECRET = "grace-hopper"  # stands for the names of a user, a host and a folder
HOME = f"C:\\Users\\{SECRET}"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_config(run, change):
    config = yaml.safe_load((run / "configuration.yaml").read_text())
    change(config)
    (run / "configuration.yaml").write_text(yaml.safe_dump(config))


def metadata_of(hub):
    return yaml.safe_load(hub.repositories[REPO].files["README.md"].decode().split("---\n")[1])


def write_events(path, rewards):
    """As mlagents-learn does, with one summary of these episodes at step 100."""
    histogram = {"num": len(rewards), "sum": sum(rewards)}
    histogram["sum_squares"] = sum(reward**2 for reward in rewards)
    text = {"dtype": "DT_STRING", "string_val": [f"init_path: {HOME}".encode()]}
    values = [
        {"tag": "Hyperparameters/text_summary", "tensor": text},
        {"tag": tags.CUMULATIVE_REWARD, "simple_value": sum(rewards) / len(rewards)},
        {"tag": f"{tags.CUMULATIVE_REWARD}_hist", "histo": histogram},
    ]
    events = [
        Event(wall_time=1, file_version="brain.Event:2", source_metadata={"writer": SECRET}),
        Event(wall_time=2, session_log={"status": "CHECKPOINT", "checkpoint_path": HOME}),
        Event(wall_time=3, log_message={"message": SECRET}),
        *(Event(wall_time=4, step=100, summary={"value": [value]}) for value in values),
    ]
    with path.open("wb") as stream:
        for event in events:
            RecordWriter(stream).write(event.SerializeToString())


@pytest.fixture
def their_run(tmp_path, run):
    """A run of mlagents-learn, which names its user and machine wherever it can."""
    theirs = write_run(tmp_path / SECRET / "results" / SECRET)
    model = onnx.load(run / "Ball.onnx")
    model.doc_string = model.graph.node[0].doc_string = f"{HOME}\\networks.py(12): forward"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=HOME)
    for path in theirs.rglob("*.onnx"):
        onnx.save(model, path)
    next(theirs.glob("Ball/events.*")).unlink()
    write_events(theirs / "Ball" / f"events.out.tfevents.1700000000.{SECRET}.1.0", [1, 1, 5, 5])
    status = json.loads((theirs / "run_logs/training_status.json").read_text())
    status["Ball"]["final_checkpoint"] = {"steps": STEP, "file_path": HOME}
    status["Ball"]["checkpoints"][0] |= {"file_path": HOME, "auxillary_file_paths": [HOME]}
    (theirs / "run_logs/training_status.json").write_text(json.dumps(status))
    for name in ("timers.json", "progress.json", "Player-0.log", "train.log", "trainer.pid"):
        (theirs / "run_logs" / name).write_text(json.dumps({"command_line_arguments": HOME}))
    (theirs / f"notes of {SECRET}.txt").write_text(SECRET)
    ball = {"init_path": HOME, "behavioral_cloning": {"demo_path": HOME}}
    ball["reward_signals"] = {"gail": {"demo_path": f"{HOME}\\{SECRET}.demo"}}
    config = {
        "behaviors": {"Unused": {"trainer_type": "sac"}, "Ball": ball},
        "env_settings": {"env_path": HOME, "env_args": ["-logFile", HOME], "listen": SECRET},
        "environment_parameters": {"arena": {"file": HOME, "channel": "0" * 32}},
        "checkpoint_settings": {"run_id": SECRET, "results_dir": HOME, "initialize_from": SECRET},
        "distributed_settings": {"ray_address": f"{SECRET}:6379"},
        "stats_writers": [f"{SECRET}:Writer"],
    }
    (theirs / "configuration.yaml").write_text(yaml.safe_dump(config))
    return theirs


def test_it_lists_and_sends_the_models_checkpoints_and_curves(tiltyard, hub, run):
    before = contents(run)

    printed = tiltyard(*PUSH, "--commit-message", "First push")

    pushed = hub.repositories[REPO]
    assert pushed.files.keys() == {
        *(".gitattributes", "README.md", "reward.png", "config.json", "configuration.yaml"),
        *("Ball.onnx", "Ball-best.onnx", "Ball/checkpoint.pt", "run_logs/training_status.json"),
        *(f"Ball/Ball-{step}.{end}" for step in (607, 1215) for end in ("onnx", "pt")),
        f"Ball/{next(run.glob('Ball/events.*')).name}",
    }
    listed = re.findall(r"(?m)^ +[\d.]+ \w+  (.+)$", printed)
    assert {*listed, ".gitattributes"} == pushed.files.keys()
    assert pushed.files["Ball.onnx"] == (run / "Ball.onnx").read_bytes()
    assert (pushed.messages, pushed.private) == (["First push"], False)
    assert f"{hub.url}/{REPO}" in printed
    assert contents(run) == before


def test_nothing_that_is_sent_names_the_user_the_host_or_a_path(tiltyard, hub, their_run, tmp_path):
    tiltyard("push", "--repo-id", REPO, "--local-dir", their_run, "--run-id", SECRET)

    files = hub.repositories[REPO].files
    assert {"Ball.onnx", "reward.png", "run_logs/training_status.json"} <= files.keys()
    for sent in [*files.values(), *map(str.encode, files), *hub.received]:
        assert SECRET.encode() not in sent
        assert tmp_path.name.encode() not in sent


def test_the_card_and_config_have_what_the_course_looks_for(tiltyard, hub, their_run, tmp_path):
    tiltyard("push", "--repo-id", REPO, "--local-dir", their_run)
    tiltyard("pull", "--repo-id", REPO)

    metadata = metadata_of(hub)
    assert metadata["library_name"] == "ml-agents"
    assert {"Ball", "ML-Agents-Ball", "reinforcement-learning"} <= {*metadata["tags"]}
    assert "ML-Agents-Unused" not in metadata["tags"]
    (metric,) = metadata["model-index"][0]["results"][0]["metrics"]
    assert (metric["type"], metric["value"]) == ("mean_reward", "3.00 +/- 2.00")
    name, first = next(
        iter(json.loads(hub.repositories[REPO].files["config.json"])["behaviors"].items())
    )
    assert (name, first["trainer_type"]) == ("Ball", "ppo")
    (curve,) = read_curves(tmp_path / "ppo-Ball" / "Ball").values()
    assert (curve.steps.tolist(), curve.values.tolist()) == ([100], [3])


def test_a_run_without_a_summary_claims_no_result(tiltyard, hub, run):
    next(run.glob("Ball/events.*")).unlink()

    tiltyard(*PUSH)

    assert "model-index" not in metadata_of(hub)
    assert "reward.png" not in hub.repositories[REPO].files


def test_a_dry_run_needs_no_client_and_sends_nothing(tiltyard, hub, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)

    assert "Ball/checkpoint.pt" in tiltyard(*PUSH, "--dry-run")
    assert "pip install huggingface_hub" in tiltyard(*PUSH, status=1)
    assert hub.received == []


def test_a_second_push_removes_the_earlier_run_but_no_other_file(tiltyard, hub, run):
    old = ["Ball/Ball-9000.onnx", "Ball/events.out.tfevents.1.HOST", "run_logs/Player-0.log"]
    old += ["Rival.onnx", "Rival/checkpoint.pt"]
    others = ["LICENSE", "replay.mp4", "handmade.onnx", "Ball/notes.txt"]
    hub.publish(REPO, dict.fromkeys(old + others, "old"))

    printed = tiltyard(*PUSH)

    assert hub.repositories[REPO].files.keys() & {*old, *others} == {*others}
    assert all(f"Removed {path}" in printed for path in old)


def test_a_killed_run_sends_its_newest_whole_checkpoint_and_warns(tiltyard, hub, run):
    (run / "Ball.onnx").unlink()
    for name in ("checkpoint.pt", "Ball-607.pt", "Ball-607.onnx"):
        (run / "Ball" / name).write_bytes(b"torn")

    printed = tiltyard(*PUSH)

    files = hub.repositories[REPO].files
    assert files["Ball/checkpoint.pt"] == (run / "Ball/Ball-1215.pt").read_bytes()
    assert b"torn" not in files.values()
    assert "Ball.onnx is missing" in printed
    assert "Ball-607.onnx cannot be read" in printed


def test_a_final_model_from_before_the_last_save_gets_a_warning(tiltyard, run):
    next(run.glob("Ball/events.*")).unlink()
    assert "Warning" not in tiltyard(*PUSH, "--dry-run")
    status = json.loads((run / "run_logs/training_status.json").read_text())
    status["Ball"]["final_checkpoint"]["steps"] = 607
    (run / "run_logs/training_status.json").write_text(json.dumps(status))

    assert "Ball.onnx is older than the checkpoint" in tiltyard(*PUSH, "--dry-run")


def test_inputs_are_sent_only_when_asked_for(tiltyard, hub, run, tmp_path):
    (tmp_path / "Expert.demo").write_bytes(b"moves")
    (tmp_path / "arena.yaml").write_bytes(b"walls")

    def name_both(config):
        config["behaviors"]["Ball"]["behavioral_cloning"] = {"demo_path": "Expert.demo"}
        config["environment_parameters"] = {"arena": {"file": "arena.yaml", "channel": "0" * 32}}

    edit_config(run, name_both)
    next(run.glob("Ball/events.*")).unlink()

    assert "--with-inputs" in tiltyard(*PUSH)
    assert not {b"moves", b"walls"} & {*hub.repositories[REPO].files.values()}
    assert "which was not shared" in tiltyard("pull", "--repo-id", REPO, "--run-id", "bare")

    tiltyard(*PUSH, "--with-inputs")
    assert "not shared" not in tiltyard("pull", "--repo-id", REPO)
    pulled = tmp_path / "ppo-Ball"
    config = yaml.safe_load((pulled / "configuration.yaml").read_text())
    demos = pulled / config["behaviors"]["Ball"]["behavioral_cloning"]["demo_path"]
    arena = pulled / config["environment_parameters"]["arena"]["curriculum"][0]["value"]["file"]
    assert [*contents(demos).values(), arena.read_bytes()] == [b"moves", b"walls"]
    assert demos.parent == arena.parent == pulled / "inputs"


def test_a_private_push_never_goes_to_a_public_repository(tiltyard, hub, run):
    next(run.glob("Ball/events.*")).unlink()
    tiltyard(*PUSH, "--private")
    assert hub.repositories[REPO].private

    hub.publish(REPO, {})

    assert "is public" in tiltyard(*PUSH, "--private", status=1)
    assert hub.repositories[REPO].files == {}


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (("--repo-id", "Ball"), "USER/NAME"),
        (("--repo-id", "eve/Ball"), "refuses your token"),
        (("--run-id", "second"), "does not exist"),
        (("--local-dir", "results"), "holds no saved run"),
        (("--configfile-name", "other.yaml"), "There is no other.yaml"),
    ],
)
def test_a_mistake_is_named_and_creates_nothing(tiltyard, hub, run, flags, advice):
    next(run.glob("Ball/events.*")).unlink()

    assert advice in tiltyard(*PUSH, *flags, status=1)
    assert hub.repositories == {}


def test_it_asks_for_a_login_before_it_does_anything(tiltyard, hub, run, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")

    assert "hf auth login" in tiltyard(*PUSH, status=1)
    assert hub.received == []
