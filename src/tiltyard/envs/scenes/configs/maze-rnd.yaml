behaviors:
  Maze:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 2048
      learning_rate: 0.002
      beta: 0.01
      epsilon: 0.2
      lambd: 0.8
      num_epoch: 3
      learning_rate_schedule: linear
    network_settings:
      normalize: false
      hidden_units: 32
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.95
        strength: 1.0
      rnd:
        gamma: 0.9
        strength: 0.5
        learning_rate: 0.005
        network_settings:
          hidden_units: 32
          num_layers: 1
    max_steps: 160000
    time_horizon: 40
    summary_freq: 10000
