behaviors:
  Grid:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 0.001
      beta: 0.01
      epsilon: 0.2
      lambd: 0.8
      num_epoch: 3
      learning_rate_schedule: linear
    network_settings:
      normalize: false
      hidden_units: 32
      num_layers: 2
      vis_encode_type: simple
      goal_conditioning_type: hyper
    reward_signals:
      extrinsic:
        gamma: 0.9
        strength: 1.0
    max_steps: 120000
    time_horizon: 20
    summary_freq: 10000
