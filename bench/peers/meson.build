# The programs that scripts/bench compares shardvan with. They are not installed.
foreach name : ['one_pass', 'rows_to_columns', 'fused_adam']
  executable(name, name + '.c', 'loop.c', 'work.c', dependencies: internal,
    c_args: '-fno-math-errno') # or square roots are taken one at a time
endforeach
executable('plain_files', 'plain_files.c', 'work.c',
  include_directories: includes, dependencies: dependency('threads'))

pair = declare_dependency(dependencies: internal,
  link_with: static_library('pair', 'pair.c', 'work.c', payload_sources, dependencies: internal))
foreach name : ['socket_exchange', 'zmq_exchange']
  executable(name, name + '.c', dependencies: pair)
endforeach
cuda_exchange_source = files('cuda_exchange.c', 'gpu_loop.c')
if have_cuda
  executable('cuda_exchange', cuda_exchange_source, dependencies: pair)
  kernels = {}
  foreach name : ['cuda_sum', 'graph_bare', 'graph_ranks']
    kernels += {name: custom_target(name + '_kernel', input: name + '.cu', output: name + '.o',
      depfile: name + '.d',
      command: [
        nvcc, '-std=c++17', '-O3', gpu_code_args,
        '-Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics',
        '-I' + meson.project_source_root(),
        '-I' + meson.project_source_root() / 'include',
        '-MMD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@',
      ])}
  endforeach
  foreach name, source : {'cuda_sum': kernels['cuda_sum'], 'cuda_copies': 'cuda_copies.c'}
    executable(name, source, 'gpu_loop.c', 'work.c', dependencies: internal)
  endforeach
  foreach name, source : {'graph_bare': kernels['graph_bare'], 'graph_shardvan': 'graph_shardvan.c'}
    executable(name, source, kernels['graph_ranks'], 'work.c', dependencies: internal)
  endforeach
endif

mpi = dependency('ompi-c', required: false, include_type: 'system')
if mpi.found()
  foreach name : ['mpi_allreduce', 'mpi_network']
    executable(name, name + '.c', 'work.c', include_directories: includes, dependencies: mpi)
  endforeach
  executable('mpi_exchange', 'mpi_exchange.c', dependencies: [pair, mpi])
endif
