# Any Gymnasium task with discrete actions: `bimpala fit --config gymnasium --data.env.id Acrobot-v1`.
base: ppo
total_steps: 200e3
threads: 1
model:
  network:
    class_path: bimpala.nn.MLP
    init_args:
      inputs: null  # these three come from the environment
      actions: null
      scale: null
      hidden: 64
  anneal: true
data:
  env:
    class_path: bimpala.envs.Gymnasium
    init_args: {id: CartPole-v1, input_names: auto, action_names: auto}
  num_envs: 32
  rollout_steps: 64
  minibatch_size: 256
  passes: 4
  gamma: 0.99
  gae_lambda: 0.95
optimizer:
  lr: 5e-3
trainer:
  accelerator: cpu
  precision: 32-true
held_out: {levels: 32, times: 2}
attention_maps: null
recorder:
  layers: [logits, value]
