# For any Gymnasium or PettingZoo environment. A config adds to these.
default_settings:
  trainer_type: ppo
  hyperparameters:
    batch_size: 256
    buffer_size: 2048
    learning_rate: 0.001
    beta: 0.001
    epsilon: 0.2
    lambd: 0.95
    num_epoch: 4 # with more, noise undoes a task that is already solved
    learning_rate_schedule: linear
    max_grad_norm: 0.5
  network_settings:
    normalize: true
    hidden_units: 64
    num_layers: 2
    activation: tanh
  reward_signals:
    extrinsic:
      gamma: 0.99
      strength: 0.1 # such games often pay on every step, and a critic learns large values slowly
  max_steps: 500000
  time_horizon: 128
  summary_freq: 10000
