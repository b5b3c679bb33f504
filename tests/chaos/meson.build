# What scripts/chaos runs. It uses the public API alone, and needs no Check.
executable('chaos_member', 'server.c', 'worker.c', 'buffers.c',
  dependencies: [shardvan, dependency('threads')], include_directories: includes)
