behaviors:
  Hallway:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 0.001
      beta: 0.03
      epsilon: 0.2
      lambd: 0.95
      num_epoch: 3
      learning_rate_schedule: linear
    network_settings:
      normalize: false
      hidden_units: 32
      num_layers: 1
      memory:
        sequence_length: 8
        memory_size: 64
    reward_signals:
      extrinsic:
        gamma: 0.95
        strength: 1.0
    max_steps: 25000
    time_horizon: 32
    summary_freq: 5000
