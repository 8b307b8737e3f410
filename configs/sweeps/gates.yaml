# Bilinear against ReLU agents of the same size, in small mazes: a few minutes on a CPU.
base: quickstart
total_steps: 200e3
held_out: {times: 1}
recorder: null
tape: null
attention_maps: null
spectra: null
sweep:
  seeds: [1, 2, 3]
  arms:
    bilinear: {}
    # A bilinear layer has two weight matrices and a ReLU layer one, so the ReLU network must be wider.
    relu: {model.network.gate: relu, model.network.channels: 23}
