# The default shape of agent in the plain maze, with all 15 actions.
base: ppo
total_steps: 140e3
model:
  network: {channels: 8}
data:
  env: {backgrounds: false}
  num_envs: 32
  rollout_steps: 16
  passes: 2
  minibatch_size: 128
  gamma: 0.9
  max_episode_steps: 16
  bootstrap_at_limit: false
optimizer:
  lr: 1e-3
trainer:
  precision: 32-true
held_out: {levels: 32, times: 4}
recorder:
  layers: [logits, value, fc]
