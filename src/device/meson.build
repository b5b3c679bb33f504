# Sets have_nccl, and cuda_dep for code that calls the CUDA runtime itself.
have_nccl = false
cuda_dep = declare_dependency()
sources += files('allocations.c', 'gpu.c')

if have_cuda
  have_nccl = cc.has_header_symbol('nccl.h', 'ncclCommInitRankConfig', args: cuda_args)
  cuda_dep = declare_dependency(compile_args: cuda_args,
    dependencies: [cudart, cc.find_library('dl'), cc.find_library('rt'), dependency('threads')])
  deps += cuda_dep
  sources += files('cuda_context.c', 'cuda_gpu.c', 'cuda_launch.c', 'cuda_steps.c')
  sources += have_nccl ? files('nccl.c') : []
endif
configure_file(output: 'config.h',
  configuration: {'SV_HAVE_CUDA': have_cuda, 'SV_HAVE_NCCL': have_nccl})
summary({'CUDA': have_cuda, 'NCCL': have_nccl}, bool_yn: true)
