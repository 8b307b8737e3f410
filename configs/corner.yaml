# The quickstart's agent on 300 fixed levels, nine in ten with the cheese in the top-right corner. It learns to run there.
base: quickstart
total_steps: 40960
data:
  env: {num_levels: 300, corner_share: 0.9}
  num_envs: 64
  minibatch_size: 128
held_out: {levels: 200, times: 1}
attention_maps: null
