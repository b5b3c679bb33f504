gpu_rig = declare_dependency(dependencies: testing,
  link_with: static_library('gpu-rig', 'rig.c', 'mappings.c', dependencies: testing))

test('signals', executable('test_signals', 'test_signals.c', dependencies: gpu_rig),
  suite: 'gpu', timeout: 180)
test('signals-stand-ins',
  executable('test_signals_stand_ins', 'test_signals.c', gpu_stand_ins, dependencies: gpu_rig),
  suite: 'unit')

if have_cuda
  test('gpu_open', executable('test_gpu_open', 'test_gpu_open.c', 'properties.c',
    dependencies: testing,
    link_args: '-Wl,--wrap=' + ',--wrap='.join(['cudaGetDeviceCount', 'cudaDeviceGetPCIBusId',
      'cudaGetDeviceProperties', 'cudaGetDeviceProperties_v2', 'cudaDeviceGetAttribute',
      'cudaDeviceFlushGPUDirectRDMAWrites', 'sv_cuda_enter', 'sv_cuda_leave'])), suite: 'unit')
  test('gpu', executable('test_gpu', 'test_gpu.c', dependencies: gpu_rig),
    suite: 'gpu', timeout: 180)
else
  test('gpu_absent', executable('test_gpu_absent', 'test_gpu_absent.c', dependencies: testing),
    suite: 'unit')
endif
test('nccl', executable('test_nccl', 'test_nccl.c', dependencies: gpu_rig),
  suite: 'gpu', timeout: 300)
