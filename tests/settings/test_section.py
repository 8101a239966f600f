from tiltyard.settings.load import load_settings


def test_changes_are_found_in_the_hyperparameters_of_any_trainer():
    keys = {"trainer_type": "sac", "hyperparameters": {"tau": 0.5}}

    changed = load_settings({"default_settings": keys}, {}).changed_from(None)

    assert changed["default_settings"]["hyperparameters"] == {"tau": 0.5}
