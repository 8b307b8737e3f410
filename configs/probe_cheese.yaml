# A probe for cheese at (8, 14), at one site of the bundled agent. Choose another with --data.site.
model:
  class_path: bimpala.probes.Probe
  init_args:
    ridge: 1.0e-4
data:
  class_path: bimpala.probes.ProbeData
  init_args:
    agent: maze
    site: stage1.block0
    concept: cheese_at
    pairs: 2000
trainer:
  max_epochs: 10 # each is up to 25 steps of L-BFGS on the whole training set
