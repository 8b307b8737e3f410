base: bimpala_maze
model:
  network: {gate: relu}
