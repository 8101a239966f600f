behaviors:
  Ball:
    trainer_type: sac
    hyperparameters:
      batch_size: 64
      buffer_size: 100000
      buffer_init_steps: 1000
      learning_rate: 0.001
      learning_rate_schedule: constant
      tau: 0.02
      steps_per_update: 10
      init_entcoef: 0.1
    network_settings:
      normalize: true
      hidden_units: 64
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.97
        strength: 1.0
    max_steps: 100000
    time_horizon: 64
    summary_freq: 10000
