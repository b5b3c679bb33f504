sources += files('cpu.c', 'cpu_avx2.c', 'cpu_avx512.c', 'cpu_custom.c', 'cpu_portable.c',
  'factors.c', 'reducers.c')

if have_cuda
  # nvcc uses its own host compiler, and the objects need no C++ library.
  sources += files('gpu.c')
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
else
  sources += files('gpu_absent.c')
endif
