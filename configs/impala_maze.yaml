# The full IMPALA network with ReLUs, under ProcGen's standard settings: the baseline of published scores.
base: ppo
model:
  network:
    class_path: bimpala.nn.Impala
    init_args: {channels: [16, 32, 32]}
