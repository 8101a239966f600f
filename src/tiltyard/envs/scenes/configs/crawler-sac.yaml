behaviors:
  Crawler:
    trainer_type: sac
    hyperparameters:
      batch_size: 128
      buffer_size: 100000
      buffer_init_steps: 1000
      learning_rate: 0.001
      learning_rate_schedule: constant
      tau: 0.02
      steps_per_update: 20
      init_entcoef: 0.002
    network_settings:
      normalize: true
      hidden_units: 128
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.8
        strength: 1.0
    max_steps: 200000
    time_horizon: 100
    summary_freq: 10000
