# The bilinear agent on all easy mazes. A lost mouse wastes steps, so episodes are cut and the discount is shorter.
base: ppo
model:
  anneal: true
data:
  num_envs: 256
  rollout_steps: 64
  gamma: 0.99
  max_episode_steps: 128
  bootstrap_at_limit: false # reaching the limit counts as a failure
recorder:
  layers: [logits, value]
  dtype: bfloat16
