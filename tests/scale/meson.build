# Run by scripts/scale, and by no suite: it measures time and memory.
executable('scale', 'scale.c', 'crew.c', 'large.c', 'many.c', 'steady.c',
  include_directories: includes, dependencies: shardvan)
