format: 1
seed_everything: 1
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: 0.5
  gradient_clip_algorithm: null
  deterministic: true
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: bimpala.ppo.PPO
  init_args:
    network:
      class_path: bimpala.Agent
      init_args:
        gate: bilinear
        channels: 2
        kernel: 3
        pool: max
        pool_size: 3
        hidden: 4
        bias: false
        actions: 15
    clip: 0.2
    value_weight: 0.5
    entropy_weight: 0.01
    anneal: false
    compile: null
data:
  class_path: bimpala.ppo.Rollouts
  init_args:
    env:
      class_path: bimpala.envs.ProcGen
      init_args:
        game: maze
        mode: easy
        start_level: 0
        num_levels: 0
        backgrounds: false
    num_envs: 4
    rollout_steps: 8
    minibatch_size: 32
    passes: 2
    gamma: 0.9
    gae_lambda: 0.95
    max_episode_steps: 16
    scale_rewards: true
    workers: 0
    overlap: false
total_steps: 32
checkpoint_seconds: 30.0
recorder: null
tape:
  class_path: bimpala.dual.Tape
  init_args:
    every: 24
held_out:
  class_path: bimpala.viz.HeldOut
  init_args:
    levels: 1
    times: 1
    start_level: 1000000
attention_maps:
  class_path: bimpala.viz.AttentionMaps
  init_args:
    levels: 1
    times: 2
    start_level: 1000000
spectra:
  class_path: bimpala.viz.SpectraLogger
  init_args:
    every: 50
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-05
    weight_decay: 0.0
    amsgrad: false
    foreach: null
    maximize: false
    capturable: false
    differentiable: false
    fused: null
    decoupled_weight_decay: false
lr_scheduler: null
