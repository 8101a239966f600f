# A curriculum of Animal-AI arenas, with no Python. In this folder, run:
#
#     tiltyard train config.yaml --env PATH/TO/Animal-AI --run-id arenas

behaviors:
  AnimalAI:
    trainer_type: ppo
    hyperparameters: {batch_size: 64, buffer_size: 2048}
    network_settings: {hidden_units: 256}
    time_horizon: 128
    max_steps: 1000000

environment_parameters:
  arena:
    curriculum:
      - name: open field
        value:
          file: open_field.yaml
          channel: &arenas 9c36c837-cad5-498a-b675-bc19c9370072
        completion_criteria:
          behavior: AnimalAI
          measure: reward
          threshold: 1.5
          min_lesson_length: 50
          require_reset: true
      - name: detour
        value:
          file: detour.yaml
          channel: *arenas
