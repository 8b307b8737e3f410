# The quickstart's agent on 200 fixed levels, nine in ten with the cheese in the top-right corner. It learns to run there.
base: quickstart
total_steps: 40960
data:
  env: {num_levels: 200, corner_share: 0.9, min_size: 5, vary_start: true}
  num_envs: 64
  minibatch_size: 128
  overlap: false
  workers: 0
optimizer:
  lr: 5e-4
held_out: {levels: 200, times: 1}
attention_maps: null
