# Gymnasium's CartPole, with a bilinear MLP: each logit is a quadratic function of the four inputs.
base: ppo
total_steps: 100e3
threads: 1
model:
  network:
    class_path: bimpala.nn.MLP
    init_args:
      inputs: [cart position, cart velocity, pole angle, pole velocity]
      scale: [1, 1, 10, 1]
      actions: 2
      hidden: 32
  entropy_weight: 0
  anneal: true
data:
  env:
    class_path: bimpala.envs.Gymnasium
    init_args: {id: CartPole-v1, input_names: auto, action_names: auto}
  num_envs: 32
  rollout_steps: 64
  minibatch_size: 256
  passes: 4
  gamma: 0.98
  gae_lambda: 0.9
optimizer:
  lr: 5e-3
trainer:
  accelerator: cpu
  precision: 32-true
held_out: {levels: 64, times: 2}
attention_maps: null
recorder:
  layers: [logits, value, fc]
