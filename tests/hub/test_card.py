from huggingface_hub import ModelCard

from tiltyard.hub.card import Result, model_card


def test_a_behaviours_name_stays_text():
    name = "<img src=x>|[a](b)\n---\nlicense: x"

    card = ModelCard(
        model_card("ada/game", [Result(name, "ppo", 10, 1.0, 0.5)], "--env Game", False)
    )

    assert card.data.license is None
    assert r"| \<img src\=x\>\|\[a\]\(b\)\\n---\\nlicense\: x | ppo |" in card.text


def test_the_hubs_client_reads_a_result_for_each_behaviour():
    results = [Result("Striker", "poca", 10, 1.0, 0.5), Result("Goal keeper", "poca", 10, -2.0)]

    card = ModelCard(model_card("ada/game", results, "--env Game", False))

    assert [(each.dataset_type, each.metric_value) for each in card.data.eval_results] == [
        ("ML-Agents-Striker", "1.00 +/- 0.50"),
        ("ML-Agents-Goal-keeper", "-2.00"),
    ]
