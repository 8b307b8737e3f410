# ProcGen's standard PPO settings, which the other configs build on. `--print_config` shows every option.
total_steps: 25e6
model:
  class_path: bimpala.ppo.PPO
  init_args:
    network:
      class_path: bimpala.Agent
      init_args: {gate: bilinear, channels: 32, kernel: 3}
    clip: 0.2
    value_weight: 0.5
    entropy_weight: 0.01
data:
  class_path: bimpala.ppo.Rollouts
  init_args:
    env:
      class_path: bimpala.envs.ProcGen
      init_args: {game: maze, mode: easy}
    num_envs: 64
    rollout_steps: 256
    passes: 3
    minibatch_size: 2048
    gamma: 0.999
    gae_lambda: 0.95
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 5e-4, eps: 1e-5}
trainer:
  gradient_clip_val: 0.5
held_out: {levels: 64, times: 10}
tape: {every: 24}
attention_maps: {levels: 3, times: 2}
spectra: {every: 50}
