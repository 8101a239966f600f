behaviors:
  Push:
    trainer_type: sac
    hyperparameters:
      batch_size: 128
      buffer_size: 100000
      buffer_init_steps: 1000
      learning_rate: 0.001
      learning_rate_schedule: constant
      tau: 0.02
      steps_per_update: 20
      init_entcoef: 0.01
    network_settings:
      normalize: false
      hidden_units: 128
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.95
        strength: 1.0
    max_steps: 200000
    time_horizon: 64
    summary_freq: 10000
