import numpy as np
import pytest
import yaml
from PIL import Image

from tests.evaluation.events import record
from tests.support.runs import config
from tiltyard.cli.main import main
from tiltyard.errors import SettingsError
from tiltyard.evaluation.plot import Subject, band_over, draw, gather_curves
from tiltyard.metrics import tags

BALL = Subject("Ball", tags.CUMULATIVE_REWARD)


def drawn(*paths):
    """The steps of each curve, by label."""
    runs = gather_curves(paths)[BALL]
    return {label: [curve.steps.tolist() for curve in curves] for label, curves in runs.items()}


def test_a_resume_replaces_lost_steps_and_leaves_out_the_pause(tmp_path):
    record(tmp_path, 900, [(100, 10, 1), (200, 20, 2), (300, 30, -9)])
    record(tmp_path, 5000, [])
    torn = record(tmp_path, 10000, [(300, 5, 3), (400, 8, np.nan), (500, 10, 5), (600, 15, 6)])
    torn.write_bytes(torn.read_bytes()[:-9])

    [[curve]] = gather_curves([tmp_path])[BALL].values()

    assert np.array(curve).tolist() == [[100, 200, 300, 500], [10, 20, 25, 30], [1, 2, 3, 5]]


def test_seeds_share_a_label_and_other_runs_do_not(tmp_path):
    for name in ("a/ppo-0", "a/ppo-1", "a/ppo-10", "a/try-1", "a/try-2", "a/sac", "b/sac"):
        record(tmp_path / name, 1, [(100, 10, 1)])

    def seeds(*names):
        runs = gather_curves([tmp_path / name for name in names])[BALL]
        return {label: len(curves) for label, curves in runs.items()}

    assert seeds(".", "a/ppo-1") == {"ppo-*": 3, "try-1": 1, "try-2": 1, "a/sac": 1, "b/sac": 1}
    assert seeds("a/ppo") == {"ppo-*": 3}
    assert seeds("a/ppo-1") == {"ppo-1": 1}


def test_runs_are_seeds_of_one_experiment_only_if_their_configs_agree(tmp_path):
    for number, (rate, source) in enumerate([(1, None), (2, None), (1, None), (1, "try-0")]):
        run = tmp_path / f"try-{number}"
        record(run, 1, [(number, 10, 1)])
        written = config(
            {"hyperparameters": {"learning_rate": rate}},
            env_settings={"seed": number},
            checkpoint_settings={"run_id": run.name, "resume": number, "initialize_from": source},
        )
        (run / "configuration.yaml").write_text(yaml.safe_dump(written))

    assert drawn(tmp_path) == {"try-0,2": [[0], [2]], "try-1": [[1]], "try-3": [[3]]}


@pytest.mark.parametrize(
    "table",
    [
        "Step,Time Elapsed,Is Training,Reward\n100,0,1,0\n200,1.5,0,7\n",
        "My run\r\nStep;Time Elapsed;Is Training\r\n100;1,0;1\r\n200;1,5;0\r\n",
    ],
)
def test_summaries_that_our_table_marks_as_inference_are_not_drawn(tmp_path, table):
    record(tmp_path / "run", 1, [(100, 10, 1)], writer="tiltyard")
    record(tmp_path / "run", 2, [(200, 10, 7)], writer="tiltyard")
    (tmp_path / "run" / "Ball" / "stats.csv").write_bytes(table.encode())

    assert drawn(tmp_path) == {"run": [[100]]}


@pytest.mark.parametrize(
    ("training", "inference"),
    [({tags.IS_TRAINING: 1}, {tags.IS_TRAINING: 0}), ({tags.POLICY_LOSS: 1}, {})],
)
def test_the_inference_of_mlagents_learn_is_not_drawn(tmp_path, training, inference):
    record(tmp_path / "run", 1, [(100, 10, 1), (200, 20, 2)], beside=training)
    record(tmp_path / "run", 2, [(200, 10, 7), (300, 20, 7)], beside=inference)

    assert drawn(tmp_path) == {"run": [[100, 200]]}


def test_inference_folders_replaced_runs_and_other_programs_files_are_not_drawn(tmp_path):
    run = tmp_path / "inference"
    record(run, 1, [(100, 10, 1)])
    record(run, 2, [(50, 10, 1)], writer="host.meta")
    record(run, 3, [(60, 10, 1)], writer="host\uf03aZone.Identifier")  # as WSL writes the colon
    record(run / "run_logs" / "old", 1, [(70, 10, 1)])
    record(run / "Ball", 1, [(80, 10, 1)]).parent.rename(run / "Ball" / "inference")

    assert list(gather_curves([tmp_path])) == [BALL]
    assert drawn(tmp_path) == {"inference": [[100]]}


def test_wildcards_are_expanded_without_a_shell(tmp_path):
    results = tmp_path / "Game [v2]"
    for name in ("ppo", "poca", "sac"):
        record(results / name, 1, [(100, 10, 1)])
    (results / "plot.png").touch()

    assert drawn(results / "p*").keys() == {"ppo", "poca"}


def test_self_play_gets_a_row_for_its_rating(tmp_path):
    record(tmp_path, 1, [(100, 10, 0)], beside={tags.ELO: 1250})

    _, _, by_steps, _ = draw(gather_curves([tmp_path])).axes

    assert by_steps.get_ylabel() == "ELO"
    assert by_steps.lines[-1].get_xydata().tolist() == [[100, 1250]]


def test_a_tag_is_named_in_full_or_by_a_part(tmp_path):
    others = {tags.ENTROPY: 3, tags.DISCRETE_ENTROPY_COEFF: 4, tags.VALUE_LOSS: 5}
    record(tmp_path, 1, [(100, 10, 1)], beside=others)

    def rows(*wanted):
        figure = draw(gather_curves([tmp_path], wanted))
        return {axes.get_ylabel(): axes.lines[-1].get_ydata()[0] for axes in figure.axes[::2]}

    assert rows("policy/entropy") == {tags.ENTROPY: 3}
    assert rows("entropy", "loss") == others
    with pytest.raises(SettingsError, match=r"(?s)--tag speed matches no.*Losses/Value Loss"):
        rows("speed")


def test_each_seed_marks_where_it_first_recorded_a_lesson(tmp_path):
    for run, step in (("ppo-0", 200), ("ppo-1", 300)):
        for begun, points in enumerate([[(100, 10, 1)], [(step, 5, 1), (400, 9, 1)]]):
            lessons = {tags.lesson_number("wall"): begun, tags.lesson_number("fixed"): 0}
            record(tmp_path / run, begun, points, beside=lessons)

    by_steps, by_time = draw(gather_curves([tmp_path])).axes

    def marks(axes):
        return [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == ":"]

    assert (marks(by_steps), marks(by_time)) == ([200, 300], [15, 15])
    assert [text.get_text() for text in by_steps.texts] == ["wall: lesson 2"]


def test_the_default_picture_replaces_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "run", 1, [(100, 10, 1)], tags.ENTROPY)
    (tmp_path / "curves.png").write_text("kept")

    assert main(["plot", "run", "--tag", "entropy"]) == 0

    assert capsys.readouterr().out == "Wrote curves-2.png.\n"
    assert (tmp_path / "curves-2.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "curves.png").read_text() == "kept"


def test_the_band_covers_only_what_every_seed_reached():
    band = band_over([np.array([[0, 10], [0, 10]]), np.array([[2, 4, 20], [4, 0, 16]])])
    assert np.array(band).tolist() == [[2, 4, 10], [3, 2, 8], [2, 0, 6], [4, 4, 10]]


def test_each_row_shows_the_mean_against_steps_and_against_time(tmp_path):
    record(tmp_path / "_ppo-0", 1, [(100, 300, 1), (200, 600, 2)])
    record(tmp_path / "_ppo-1", 1, [(100, 300, 3), (200, 600, 6)])
    record(tmp_path / "poca", 1, [(100, 1, 7)], tags.GROUP_CUMULATIVE_REWARD)

    by_steps, by_time, of_group, _ = draw(gather_curves([tmp_path])).axes

    assert by_steps.lines[-1].get_xydata().tolist() == [[100, 2], [200, 4]]
    assert by_time.lines[-1].get_xydata().tolist() == [[5, 2], [10, 4]]
    assert "minutes" in by_time.get_xlabel()
    assert [text.get_text() for text in by_time.get_legend().texts] == ["_ppo-* (2 seeds)"]
    assert of_group.get_ylabel() == "Mean group reward"


def test_a_resumed_run_of_ours_is_drawn_as_its_table_has_it(results, tmp_path):
    results.train(config({"max_steps": 1000}))
    results.train(config({"max_steps": 2000}), resume=True)

    [curve] = gather_curves([results.path])[BALL]["run"]
    assert curve.steps.tolist() == [500, 1000, 1500, 2000]
    assert curve.values == pytest.approx(results.column(tags.CUMULATIVE_REWARD), rel=1e-4)
    assert main(["plot", str(results.path), "-o", str(tmp_path / "new" / "plot.png")]) == 0
    with Image.open(tmp_path / "new" / "plot.png") as picture:
        assert picture.width > picture.height


@pytest.mark.parametrize(
    ("run", "output", "message"),
    [
        ("missing", "a.png", "does not exist"),
        ("young", "a.png", "No reward is recorded"),
        ("good", "a.docx", "must end in one of .png"),
        ("good", "file/a.png", "Cannot write"),
    ],
)
def test_mistakes_are_explained(tmp_path, capsys, run, output, message):
    record(tmp_path / "young", 1, [])
    record(tmp_path / "good", 1, [(100, 10, 1)])
    (tmp_path / "file").touch()

    assert main(["plot", str(tmp_path / run), "-o", str(tmp_path / output)]) == 1
    assert message in capsys.readouterr().err


def test_a_curve_ends_before_a_record_that_fails_its_checksum(tmp_path):
    path = record(tmp_path / "run", 1000, [(100, 1, 1.0), (200, 2, 2.1), (300, 3, 3.0)])
    path.write_bytes(path.read_bytes().replace(np.float32(2.1).tobytes(), np.float32(9).tobytes()))

    assert drawn(tmp_path / "run") == {"run": [[100]]}


def test_the_legend_of_a_whole_study_fits_beside_the_curves(tmp_path):
    for number in range(30):
        record(tmp_path / str(number), 1000, [(100, 1, 1.0), (200, 2, 2.0)])

    figure = draw(gather_curves([tmp_path]))
    figure.draw_without_rendering()

    legend = figure.axes[1].get_legend().get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert figure.axes[0].get_position().height > 0.7
