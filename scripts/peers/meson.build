# The programs that scripts/bench compares shardvan with. They are not installed.
foreach name : ['one_pass', 'rows_to_columns']
  executable(name, name + '.c', 'loop.c', 'work.c',
    include_directories: includes, dependencies: dependency('threads'))
endforeach
executable('fused_adam', 'fused_adam.c', 'loop.c', 'work.c', include_directories: includes,
  c_args: '-fno-math-errno', # or square roots are taken one at a time
  dependencies: [dependency('threads'), meson.get_compiler('c').find_library('m')])
executable('plain_files', 'plain_files.c', 'work.c',
  include_directories: includes, dependencies: dependency('threads'))

pair = declare_dependency(dependencies: internal,
  link_with: static_library('pair', 'pair.c', 'work.c', payload_sources, dependencies: internal))
foreach name : ['socket_exchange', 'zmq_exchange']
  executable(name, name + '.c', dependencies: pair)
endforeach
cuda_exchange_source = files('cuda_exchange.c')
if have_cuda
  executable('cuda_exchange', cuda_exchange_source, dependencies: pair)
endif

mpi = dependency('ompi-c', required: false, include_type: 'system')
if mpi.found()
  executable('mpi_allreduce', 'mpi_allreduce.c', 'work.c',
    include_directories: includes, dependencies: mpi)
  executable('mpi_exchange', 'mpi_exchange.c', dependencies: [pair, mpi])
endif
