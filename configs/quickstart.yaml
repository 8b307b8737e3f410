# A small agent that learns mazes up to 7×7 from the game's own reward, in minutes on a CPU.
base: ppo
total_steps: 450e3
threads: 1 # the games run beside it, so results do not depend on the number of cores
model:
  network: {channels: 16, hidden: 32, stride: 4, whiten: true, normalise: true}
  entropy_weight: 0.05
  anneal: true
data:
  env: {backgrounds: false}
  num_envs: 128
  rollout_steps: 8
  passes: 1
  minibatch_size: 256
  gamma: 0.85
  gae_lambda: 0.7
  max_episode_steps: 16
  bootstrap_at_limit: false # reaching the limit counts as a failure
  overlap: true
  workers: 0
optimizer:
  lr: 2e-3
trainer:
  accelerator: cpu
  precision: 32-true
held_out: {levels: 32, times: 2}
attention_maps: {times: 1}
recorder:
  layers: [logits, value, fc]
only_if: # so that another game, or another class of network, can take the place of these
  - when: {data.env.game: maze}
    data:
      env: {max_size: 7, random_start: true, four_moves: true}
    held_out: {levels: 500, max_steps: 40}
  - when: {data.env.game: maze, model.network.class_path: bimpala.Agent}
    model:
      network: {actions: 4, crop: 28} # a patch of the stem for each cell
