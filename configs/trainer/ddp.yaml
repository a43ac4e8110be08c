defaults:
  - default

strategy: ddp
devices: null # on each node; by default as torchrun or SLURM says, else every GPU, else 2
num_nodes: null
