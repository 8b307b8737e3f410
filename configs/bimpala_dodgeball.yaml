base: ppo
data:
  env: {game: dodgeball}
