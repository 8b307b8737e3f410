base: bimpala_plunder
model:
  network: {gate: relu}
