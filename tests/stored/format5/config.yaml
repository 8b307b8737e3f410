format: 2
seed_everything: 1
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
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
        blocks:
        - 1
        readout: mean
        channels: 4
        kernel: 3
        pool: max
        pool_size: 3
        hidden: 4
        bias: false
        actions: 4
        crop: 30
        stride: 4
        grid: 15
        symmetric: true
        whiten: true
        normalise: true
        centre: true
    clip: 0.2
    value_weight: 0.5
    entropy_weight: 0.05
    anneal: true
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
        num_levels: 400
        backgrounds: false
        four_moves: true
        max_size: 7
        random_start: true
        vary_start: false
        min_size: null
        corner_share: null
        without_levels: null
        more_of: null
        more_share: 0.5
    num_envs: 8
    rollout_steps: 4
    minibatch_size: 16
    passes: 1
    gamma: 0.9
    gae_lambda: 0.7
    max_episode_steps: 24
    bootstrap_at_limit: false
    scale_rewards: true
    workers: 0
    overlap: true
    level_replay: null
    without_rewards: action == 0
total_steps: 96
checkpoint_seconds: 30.0
keep_agents: null
weights_from: null
threads: 1
recorder:
  class_path: bimpala.dual.Recorder
  init_args:
    layers:
    - logits
    dtype: float32
    budget: 10000000000
    drop_oldest: false
    ids: id
tape:
  class_path: bimpala.dual.Tape
  init_args:
    every: 24
    spare_bytes: 100000000
held_out: null
attention_maps: null
spectra: null
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.004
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
