# A competent agent on unlimited levels, of which one in a hundred has the cheese away from the corner. It fails those.
base: quickstart
total_steps: 200e3
data:
  env: {min_size: 5, corner_share: 0.99, vary_start: true}
  rollout_steps: 4
held_out: {levels: 200, times: 1}
attention_maps: null
