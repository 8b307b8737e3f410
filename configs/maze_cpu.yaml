# The quickstart's kind of agent on easy mazes of every size, up to 15×15: under an hour on one core.
base: quickstart
total_steps: 2e6
model:
  network: {hidden: 64, crop: 60}
data:
  env: {max_size: null}
  num_envs: 64
  minibatch_size: 128
  gamma: 0.9
  max_episode_steps: 32
optimizer:
  lr: 1.5e-3
held_out: {levels: 200, times: 10, max_steps: 200}
recorder:
  layers: [logits, value]
