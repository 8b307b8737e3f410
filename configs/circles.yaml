# The dual form outside RL: a classifier of two circles, under the same recorder.
model:
  class_path: bimpala.examples.Classifier
data:
  class_path: bimpala.examples.Circles
recorder:
  layers: [hidden0, hidden1, hidden2, out]
trainer:
  accelerator: cpu
  max_epochs: 50
  log_every_n_steps: 10
  callbacks:
    - class_path: bimpala.examples.DrawAttention
