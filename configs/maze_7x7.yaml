# The quickstart's task and time, with a network that suits the maze: it reads whole cells, and its weights are tied
# under turning and mirroring. It solves far more, but it is not the paper's network.
base: quickstart
total_steps: 250e3
model:
  network: {blocks: [5], readout: mean, grid: 15, crop: 30, symmetric: true}
data:
  rollout_steps: 4
  minibatch_size: 128
  gamma: 0.9
  max_episode_steps: 24
optimizer:
  lr: 4e-3
