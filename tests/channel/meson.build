traffic_rig = declare_dependency(dependencies: job_rig,
  link_with: static_library('traffic-rig', 'traffic.c', dependencies: testing))

gpu_exchange_rig = declare_dependency(dependencies: [traffic_rig, gpu_rig],
  link_with: static_library('gpu-exchange-rig', 'gpu_faults.c', 'gpu_flow.c', 'gpu_lane.c',
    'gpu_member.c', dependencies: testing))
on_gpu = executable('test_exchange_gpu', 'test_gpu.c',
  c_args: '-DON_STAND_INS=0', dependencies: gpu_exchange_rig)
on_stand_ins = executable('test_exchange_stand_ins', 'test_gpu.c', gpu_stand_ins,
  c_args: '-DON_STAND_INS=1', dependencies: gpu_exchange_rig)
foreach van : ['shm', 'tcp']
  test('exchange-gpu-' + van, on_gpu, args: van, suite: 'gpu', timeout: 240)
endforeach
foreach van, suite : suite_of_van
  test('exchange-stand-ins-' + van, on_stand_ins, args: van, suite: suite, timeout: 300)
endforeach

ends_rig = declare_dependency(dependencies: traffic_rig,
  link_with: static_library('ends-rig', 'ends.c', dependencies: testing))

counted = ['malloc', 'calloc', 'realloc', 'aligned_alloc', 'strdup', 'mmap64', 'memfd_create',
  'ibv_reg_mr', 'ibv_reg_mr_iova2']
programs = {'soak': executable('test_soak', 'test_soak.c', 'tally.c', dependencies: ends_rig,
  link_args: '-Wl,--wrap=' + ',--wrap='.join(counted))}
foreach name : ['calls', 'turns', 'traffic', 'input', 'opening', 'failures', 'closing', 'timing']
  programs += {name: executable('test_' + name, 'test_' + name + '.c', dependencies: ends_rig)}
endforeach
in_turn = ['-c', 'for program; do "$program" rdma || exit; done', 'sh']
foreach name, program : programs
  foreach van : ['shm', 'tcp']
    test('exchange-' + name + '-' + van, program, args: van, suite: 'job', timeout: 600)
  endforeach
  in_turn += program
endforeach
# One test, because a guest takes longer to start than most of these take to run.
test('exchange-rdma', find_program('sh'), args: in_turn, suite: 'rdma', timeout: 600)
