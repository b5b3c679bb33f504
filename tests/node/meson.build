test('strangers', executable('test_strangers', 'test_strangers.c', 'listeners.c',
  dependencies: job_rig), suite: 'job', timeout: 300)
test('leaving', executable('test_leaving', 'test_leaving.c', dependencies: job_rig), suite: 'job',
  timeout: 300)

program = executable('test_rejoin', 'test_rejoin.c', dependencies: commit_rig,
  link_with: checkpoint_rig)
foreach van, suite : long_suite_of_van
  test('rejoin-' + van, program, args: van, suite: suite, timeout: 600)
endforeach

if have_cuda
  wrapped = ['cudaGetDeviceCount', 'cudaGetDevice', 'cudaDeviceGetPCIBusId',
    'cudaGetDeviceProperties', 'cudaGetDeviceProperties_v2']
  test('nearest-nic', executable('test_nearest_nic', 'test_nearest_nic.c',
    '../device/properties.c', dependencies: job_rig,
    link_args: '-Wl,--wrap=' + ',--wrap='.join(wrapped)), suite: 'rdma', timeout: 300)
endif

fabrics = executable('test_fabrics', 'test_fabrics.c', '../collective/exercise.c',
  dependencies: ends_rig)
eight_nics = {'RDMA_VM_OPTIONS': '--nics 8'}
test('fabrics', fabrics, suite: 'rdma', timeout: 600, env: eight_nics)
test('fabrics-slow', fabrics, args: 'slow', suite: ['rdma', 'long'], timeout: 600, env: eight_nics)

test('embedded',
  executable('test_embedded', 'test_embedded.c', '../control/rig.c', dependencies: testing),
  suite: 'job', timeout: 120)
test('hosts', find_program('python3'), suite: ['job', 'repeat'], timeout: 600,
  args: [files('test_hosts.py'), shardvan_cli, examples['sum']],
  env: {'PYTHONPATH': meson.project_source_root() / 'scripts/lib', 'PYTHONDONTWRITEBYTECODE': '1'})
test('without-rdma-core', find_program('python3'), suite: 'job',
  args: [files('test_without_rdma_core.py'), shardvan_cli, examples['sum'], 'Anywhere'])
test('without-rdma-core-on-nics', find_program('python3'), suite: 'rdma',
  args: [files('test_without_rdma_core.py'), shardvan_cli, examples['sum'], 'OnNics'])
test('chaos-rdma', find_program('python3'), suite: ['rdma', 'long'], timeout: 600,
  args: [files('../../scripts/lib/chaos.py'), '--build', meson.project_build_root(), '--on', 'rdma',
    '--rounds', '12', '--heartbeat', '10', '--no-deadlines'],
  depends: [shardvan_cli, chaos_member],
  env: {'RDMA_VM_OPTIONS': '--nics 4', 'PYTHONDONTWRITEBYTECODE': '1'})
chaos_member_stand_in = executable('chaos_member_stand_in', chaos_gpu_sources, gpu_stand_ins,
  dependencies: testing)
foreach gpu, setup : {'cuda': [chaos_member_cuda, 'gpu'], 'stand-in': [chaos_member_stand_in, 'job']}
  test('chaos-' + gpu, find_program('python3'), suite: setup[1], timeout: 600,
    args: [files('../../scripts/lib/chaos.py'), '--build', meson.project_build_root(), '--gpu', gpu,
      '--on', 'shm', '--on', 'split-local', '--rounds', '4', '--heartbeat', '3', '--no-deadlines',
      '--only', 'kill_while_parked', '--only', 'kill'],
    depends: [shardvan_cli, setup[0]], env: {'PYTHONDONTWRITEBYTECODE': '1'})
endforeach
