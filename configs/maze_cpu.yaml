# An agent for easy mazes of every size, up to 15×15, on a CPU. Its weights fit any crop, so it can learn small mazes
# first, which cost far less. scripts/grow_maze.py does that, and made the bundled agent `maze_small`.
base: quickstart
total_steps: 1.5e6
model:
  network: {blocks: [2, 6], readout: mean, grid: 15, crop: 64, symmetric: true}
  value_weight: 0.25
data:
  env: {max_size: null}
  gamma: 0.93
  max_episode_steps: 40
optimizer:
  lr: 3e-3
held_out: {levels: 200, times: 1, max_steps: 200}
recorder:
  layers: [logits, value]
