import json

import pytest
import yaml

from tiltyard.envs.configs import settings_for
from tiltyard.errors import SettingsError
from tiltyard.settings.parameters import GaussianSampler, MultiRangeSampler

LESSONS = {
    "measure": "progress",
    "thresholds": [0.2, 0.6],
    "min_lesson_length": 7,
    "signal_smoothing": False,
    "parameters": {"height": [1, 2, 4], "width": [9, 8, 7]},
}
SAMPLERS = {
    "resampling-interval": 300,
    "mass": {"sampler-type": "gaussian", "mean": 2, "st_dev": 0.5},
    "size": {"sampler-type": "multirange_uniform", "intervals": [[1, 2], [5, 6]]},
}
ANY_BEHAVIOR = {"default_settings": {}}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        is_json = name.endswith(".json")
        path.write_text(json.dumps(content, indent="\t") if is_json else yaml.safe_dump(content))
        return path

    return save


def lessons_of(settings, name="height"):
    return [
        (lesson.value.value, (c := lesson.completion_criteria) and (c.behavior, c.threshold))
        for lesson in settings.environment_parameters[name].curriculum
    ]


def test_every_form_of_a_curriculum_gives_the_same_lessons(save, caplog):
    body = save("lessons/Wall.json", LESSONS)
    save("lessons/Wall.json.meta", "guid")
    sources = [save("all.yaml", {"Wall": LESSONS}), body, body.parent]

    loaded = [settings_for(ANY_BEHAVIOR, {"curriculum": source}) for source in sources]
    loaded.append(settings_for(ANY_BEHAVIOR | {"curriculum": {"Wall": LESSONS}}, {}))

    assert loaded == [loaded[0]] * 4
    assert lessons_of(loaded[0]) == [(1, ("Wall", 0.2)), (2, ("Wall", 0.6)), (4, None)]
    criteria = loaded[0].environment_parameters["width"].curriculum[1].completion_criteria
    assert (criteria.measure, criteria.min_lesson_length) == ("progress", 7)
    assert not criteria.signal_smoothing
    assert ["tiltyard upgrade" in message for message in caplog.messages] == [True] * 4


def test_a_lone_file_of_any_name_belongs_to_the_only_behavior(save):
    settings = settings_for({"behaviors": {"Wall": {}}}, {"curriculum": save("c.json", LESSONS)})

    assert lessons_of(settings)[0] == (1, ("Wall", 0.2))


def test_lessons_for_an_unlisted_behavior_warn_beside_the_listed_ones(save, caplog):
    settings_for({"behaviors": {"Wall": {}}}, {"curriculum": save("c.yaml", {"Wal": LESSONS})})

    assert "wait for 'Wal', but the config lists 'Wall'" in caplog.text


def test_a_sampler_file_and_its_section_keep_the_interval(save):
    from_file = settings_for(ANY_BEHAVIOR, {"sampler": save("s.yaml", SAMPLERS)})

    mass, size = from_file.environment_parameters.values()
    assert mass.curriculum[0].value == GaussianSampler(mean=2, st_dev=0.5)
    assert size.curriculum[0].value == MultiRangeSampler(intervals=[[1, 2], [5, 6]])
    assert mass.resampling_interval == size.resampling_interval == 300
    assert settings_for(ANY_BEHAVIOR | {"parameter_randomization": SAMPLERS}, {}) == from_file


def test_the_empty_sections_that_a_release_wrote_are_no_news(caplog):
    written = ANY_BEHAVIOR | {"curriculum": None, "parameter_randomization": None}

    assert settings_for(written, {}).environment_parameters is None
    assert not caplog.messages


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("curriculum", "A:\n thresholds: [1]\n parameters:\n  x: [1]", "line 4: .*give 2 values"),
        ("curriculum", "A:\n thresholds: [one]\n parameters: {}", r"line 2: A.thresholds\[0\]"),
        ("curriculum", "A:\n thresholds: [1]", "A.parameters: it is missing"),
        ("curriculum", "", "it is empty"),
        ("curriculum", "[1]", "expected keys"),
        ("sampler", "x:\n sampler-type: unifrom", "line 2: x.sampler-type: .*mean uniform"),
        ("sampler", "x:\n sampler-type: uniform\n min_value: a", "line 3: x.min_value"),
        ("sampler", "x:\n min_value: 1", "x.sampler-type: it is missing"),
        ("sampler", "resampling-interval: 0\nx: {sampler-type: uniform}", "line 1: resampling-i"),
    ],
)
def test_a_mistake_is_reported_in_the_terms_of_its_own_file(tmp_path, flag, text, message):
    (tmp_path / "old.yaml").write_text(text)

    with pytest.raises(SettingsError, match=rf"(?s)old\.yaml has 1 problem.*{message}"):
        settings_for(ANY_BEHAVIOR, {flag: tmp_path / "old.yaml"})


def test_a_folder_without_curricula_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="has no JSON or YAML file"):
        settings_for(ANY_BEHAVIOR, {"curriculum": tmp_path})


def test_on_a_resume_only_a_typed_lesson_counts():
    config = ANY_BEHAVIOR | {"checkpoint_settings": {"lesson": 1}}

    def lesson(**flags):
        return settings_for(config, flags).checkpoint_settings.lesson

    assert (lesson(), lesson(resume=True), lesson(resume=True, lesson="2")) == (1, None, 2)


@pytest.mark.parametrize(
    ("flag", "content", "cure"),
    [
        ("curriculum", SAMPLERS, "after --sampler"),
        ("sampler", LESSONS, "after --curriculum"),
        ("sampler", {"default": {"trainer": "ppo"}}, "without a flag"),
    ],
)
def test_a_file_after_the_wrong_flag_is_told_its_place(save, flag, content, cure):
    with pytest.raises(SettingsError, match=cure):
        settings_for(ANY_BEHAVIOR, {flag: save("old.yaml", content)})
