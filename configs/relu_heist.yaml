base: bimpala_heist
model:
  network: {gate: relu}
