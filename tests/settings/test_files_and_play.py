import pickle

import pytest

from tiltyard.errors import SettingsError
from tiltyard.settings.load import load_settings
from tiltyard.settings.parameters import MAX_FILE_BYTES, read_files

CHANNEL = "9c36c837-cad5-498a-b675-bc19c9370072"


def with_arena(written):
    return load_settings({"environment_parameters": {"arena": written}}, {})


def test_a_files_bytes_travel_with_it_but_only_its_path_is_saved(tmp_path):
    path = tmp_path / "arena.yaml"
    path.write_bytes(b"walls\r\n\xff")
    settings = with_arena({"file": str(path), "channel": CHANNEL})
    read_files(settings.environment_parameters)
    path.unlink()

    travelled = pickle.loads(pickle.dumps(settings.with_sampler_seeds(1)))

    assert travelled.environment_parameters["arena"].curriculum[0].value.content == b"walls\r\n\xff"
    saved = settings.as_dict()
    lesson = saved["environment_parameters"]["arena"]["curriculum"][0]
    assert lesson["value"] == {"file": str(path), "channel": CHANNEL}
    assert load_settings(saved, {}).as_dict() == saved


@pytest.mark.parametrize(
    ("size", "complaint"), [(None, r"Cannot read .*late"), (MAX_FILE_BYTES + 1, "too large")]
)
def test_a_later_lessons_file_is_checked_at_the_start(tmp_path, size, complaint):
    if size:
        (tmp_path / "late").write_bytes(bytes(size))
    first = {"name": "a", "value": 1, "completion_criteria": {"behavior": "A"}}
    late = {"name": "b", "value": {"file": str(tmp_path / "late"), "channel": CHANNEL}}
    settings = with_arena({"curriculum": [first, late]})

    with pytest.raises(SettingsError, match=complaint):
        read_files(settings.environment_parameters)


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ({"file": "a"}, "channel.*missing"),
        ({"file": "a", "channel": 12}, "12 is not a UUID"),
        ({"file": "a", "chanel": CHANNEL}, "did you mean channel"),
    ],
)
def test_a_file_needs_the_id_of_a_channel(written, complaint):
    with pytest.raises(SettingsError, match=complaint):
        with_arena(written)


@pytest.mark.parametrize(
    ("written", "flags", "expected"),
    [
        ({"time_scale": 20, "width": 84}, {"play": True}, (1280, 720, 1, 60)),
        ({}, {"play": True, "time_scale": "2"}, (1280, 720, 2, 60)),
        ({"play": True, "width": 900}, {}, (900, 720, 1, 60)),
        ({"play": False}, {}, (84, 84, 20, -1)),
    ],
)
def test_play_beats_the_config_but_not_a_flag(written, flags, expected):
    engine = load_settings({"engine_settings": written}, flags).engine_settings

    assert (engine.width, engine.height, engine.time_scale, engine.target_frame_rate) == expected
