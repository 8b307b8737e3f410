# The kernel and pool sizes of Oozeer, Erisken and Rigg's own agent.
base: bimpala_maze
model:
  network: {kernel: 7, pool_size: 7}
