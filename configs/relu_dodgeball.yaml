base: bimpala_dodgeball
model:
  network: {gate: relu}
