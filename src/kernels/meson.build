# Finds the CUDA toolkit, and sets have_cuda, nvcc, cuda_args, gpu_code_args and cudart.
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
  # Code for X.0 runs on every X.y, so 100 also serves the B300, and 120 the GB10.
  gpu_archs = get_option('gpu_archs')
  if gpu_archs.length() == 0
    known_archs = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
    foreach arch : ['80', '90', '100', '120']
      if known_archs.contains('sm_' + arch) # Blackwell needs CUDA 12.8
        gpu_archs += arch
      endif
    endforeach
  endif
  message('GPU kernels for sm_' + ', sm_'.join(gpu_archs))
  # The driver compiles the oldest one's PTX for any newer GPU that has no code of its own.
  gpu_code_args = ['-Xfatbin=-compress-all',
    '-gencode=arch=compute_@0@,code=compute_@0@'.format(gpu_archs[0])]
  foreach arch : gpu_archs
    gpu_code_args += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
  endforeach

  # nvcc uses its own host compiler, and the objects need no C++ library.
  foreach name : ['gpu_kernels', 'gpu_copy_list', 'gpu_program']
    sources += custom_target(name,
      input: name + '.cu',
      output: name + '.o',
      depfile: name + '.d',
      command: [
        nvcc, '-std=c++17', '-O3', '--fmad=false', gpu_code_args,
        '-Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics',
        '-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'include',
        '-MMD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@',
      ],
    )
  endforeach
endif
