behaviors:
  Grid:
    trainer_type: sac
    hyperparameters:
      batch_size: 128
      buffer_size: 50000
      buffer_init_steps: 1000
      learning_rate: 0.002
      learning_rate_schedule: constant
      tau: 0.05
      steps_per_update: 40
      init_entcoef: 0.05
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
    max_steps: 50000
    time_horizon: 20
    summary_freq: 10000
