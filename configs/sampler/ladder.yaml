_target_: ebm.samplers.Ladder
levels: 24
moves: 2
jumps: 10
