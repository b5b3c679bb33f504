# Run by scripts/scale, and by no suite: it measures time and memory.
executable('scale', 'scale.c', 'job.c', 'large.c', 'many.c', 'steady.c',
  include_directories: includes, dependencies: shardvan)
