# Finds the CUDA toolkit, and sets have_cuda, nvcc, cuda_args and cudart.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
have_cuda = nvcc.found()

if have_cuda
  fs = import('fs')
  nvcc_path = run_command('realpath', nvcc.full_path(), check: true).stdout().strip()
  cuda_root = fs.parent(fs.parent(nvcc_path))
  # A distribution's toolkit is on the compiler's own paths.
  cuda_args = cuda_root == '/usr' ? [] : ['-isystem' + cuda_root / 'include']
  cudart = cc.find_library('cudart_static', static: true, required: get_option('cuda'),
    dirs: cuda_root == '/usr' ? [] : [cuda_root / 'lib64', cuda_root / 'lib'])
  is_recent = cc.compiles('#include <cuda.h>\n_Static_assert(CUDA_VERSION >= 12000, "");',
    args: cuda_args, name: 'CUDA 12 or later')
  assert(is_recent or not get_option('cuda').enabled(), 'shardvan needs CUDA 12 or later')
  have_cuda = cudart.found() and is_recent
endif

sources += files('cpu.c', 'cpu_avx2.c', 'cpu_avx512.c', 'cpu_custom.c', 'cpu_portable.c',
  'factors.c', 'reducers.c')

if have_cuda
  # nvcc uses its own host compiler, and the objects need no C++ library.
  foreach name : ['gpu_kernels', 'gpu_copy_list']
    sources += custom_target(name,
      input: name + '.cu',
      output: name + '.o',
      depfile: name + '.d',
      command: [
        nvcc, '-std=c++17', '-O3', '--fmad=false',
        '-gencode=arch=compute_80,code=sm_80',
        '-gencode=arch=compute_90,code=[sm_90,compute_90]',
        '-Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics',
        '-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'include',
        '-MMD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@',
      ],
    )
  endforeach
endif
