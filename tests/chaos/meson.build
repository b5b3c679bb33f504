# What scripts/chaos runs. It uses the public API alone, and needs no Check.
chaos_sources = files('server.c', 'worker.c', 'buffers.c')
chaos_member = executable('chaos_member', chaos_sources,
  dependencies: [shardvan, dependency('threads')], include_directories: includes)
# The GPU mode takes its streams and graphs from the library's table of GPU ops.
chaos_gpu_sources = chaos_sources + files('gpu.c')
chaos_member_cuda = executable('chaos_member_cuda', chaos_gpu_sources, dependencies: internal)
