# Figure 4 of Oozeer, Erisken and Rigg, for GPUs: 36 runs of 25 million steps.
# In each game, a bilinear agent, a ReLU one of its width and half its parameters, and a ReLU one of its size.
base: ppo
held_out: {levels: 200}
recorder: null
sweep:
  seeds: [1, 2, 3]
  arms:
    maze-bilinear: {base: bimpala_maze}
    maze-relu: {base: bimpala_maze, model.network: &relu {gate: relu}}
    maze-relu-matched: {base: bimpala_maze, model.network: &matched {gate: relu, channels: 45, hidden: 364}}
    heist-bilinear: {data.env.game: heist}
    heist-relu: {data.env.game: heist, model.network: *relu}
    heist-relu-matched: {data.env.game: heist, model.network: *matched}
    plunder-bilinear: {data.env.game: plunder}
    plunder-relu: {data.env.game: plunder, model.network: *relu}
    plunder-relu-matched: {data.env.game: plunder, model.network: *matched}
    dodgeball-bilinear: {data.env.game: dodgeball}
    dodgeball-relu: {data.env.game: dodgeball, model.network: *relu}
    dodgeball-relu-matched: {data.env.game: dodgeball, model.network: *matched}
