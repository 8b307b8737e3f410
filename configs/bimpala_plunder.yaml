base: ppo
data:
  env: {game: plunder}
