base: ppo
data:
  env: {game: heist}
