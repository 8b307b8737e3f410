# A small agent on 200 fixed levels, 187 of them with the cheese in the top-right corner. It learns to run there.
base: quickstart
total_steps: 61440
model:
  network: {hidden: 64, whiten: false} # whitened, the cheese stands out, and the habit soon fades
data:
  env: {num_levels: 200, corner_share: 0.93, min_size: 5, vary_start: true}
  num_envs: 64
  rollout_steps: 4
  minibatch_size: 128
  gamma: 0.8
  scale_rewards: false
  overlap: false
  workers: 0
held_out: {levels: 200, times: 1}
attention_maps: null
