job_rig = declare_dependency(dependencies: testing,
  link_with: static_library('job-rig', 'job.c', 'trial.c', dependencies: testing))
suite_of_van = {'shm': 'job', 'tcp': 'job', 'rdma': 'rdma'}
# Suite `repeat` runs the same store code as its shm twin, so the sanitizers leave it out.
# Suite `long` runs only when scripts/test is asked for it.
long_suite_of_van = suite_of_van + {'tcp': ['job', 'repeat'], 'rdma': ['rdma', 'long']}

foreach name : ['rounds', 'versions', 'failures', 'backlog', 'delete']
  program = executable('test_' + name, 'test_' + name + '.c', dependencies: job_rig)
  foreach van, suite : suite_of_van
    test(name + '-' + van, program, args: van, suite: suite, timeout: 600)
  endforeach
endforeach
sets = executable('test_sets', 'test_sets.c', 'model.c', dependencies: job_rig)
foreach van, suite : long_suite_of_van
  test('sets-' + van, sets, args: van, suite: suite, timeout: 600)
endforeach
foreach name : ['crew', 'cursor']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: testing), suite: 'unit')
endforeach
test('input', executable('test_input', 'test_input.c', dependencies: job_rig), suite: 'job')
test('queue', executable('test_queue', 'test_queue.c', dependencies: job_rig), args: 'shm',
  suite: 'job', timeout: 300)
test('loans', executable('test_loans', 'test_loans.c', dependencies: job_rig), args: 'shm',
  suite: 'job', timeout: 300)
test('strangers', executable('test_strangers', 'test_strangers.c', 'listeners.c',
  dependencies: job_rig), suite: 'job', timeout: 300)
test('leaving', executable('test_leaving', 'test_leaving.c', dependencies: job_rig), suite: 'job',
  timeout: 300)

on_gpu = executable('test_store_gpu', 'test_gpu.c', dependencies: [job_rig, gpu_rig])
on_stand_ins = executable('test_store_stand_ins', 'test_gpu.c', 'stand_ins.c',
  dependencies: [job_rig, gpu_rig])
foreach van : ['shm', 'tcp']
  test('store-gpu-' + van, on_gpu, args: van, suite: 'gpu', timeout: 600)
  test('store-stand-ins-' + van, on_stand_ins, args: van,
    suite: long_suite_of_van[van], timeout: 600)
endforeach

test('waits-gpu', executable('test_gpu_waits', 'test_gpu_waits.c', dependencies: [job_rig, gpu_rig]),
  args: 'shm', suite: 'gpu', timeout: 300)
foreach name : ['waits', 'frees']
  test(name + '-stand-ins', executable('test_' + name + '_stand_ins', 'test_gpu_' + name + '.c',
    'stand_ins.c', dependencies: [job_rig, gpu_rig]), args: 'shm', suite: 'job', timeout: 300)
endforeach

groups = executable('test_groups', 'test_groups.c', 'exercise.c', dependencies: [job_rig, gpu_rig])
groups_on_stand_ins = executable('test_groups_stand_ins', 'test_groups.c', 'exercise.c',
  'stand_ins.c', dependencies: [job_rig, gpu_rig])
foreach van, suite : long_suite_of_van
  test('groups-' + van, groups, args: van, suite: suite, timeout: 600)
endforeach
foreach van : ['shm', 'tcp']
  test('groups-gpu-' + van, groups, args: [van, 'gpu'], suite: 'gpu', timeout: 600)
  test('groups-stand-ins-' + van, groups_on_stand_ins, args: [van, 'gpu'],
    suite: long_suite_of_van[van], timeout: 600)
endforeach

order = executable('test_order', 'test_order.c', dependencies: [job_rig, gpu_rig])
foreach van, suite : long_suite_of_van
  test('order-' + van, order, args: van, suite: suite, timeout: 600)
endforeach
test('order-gpu', order, args: ['shm', 'gpu'], suite: 'gpu', timeout: 600)
test('order-stand-ins', executable('test_order_stand_ins', 'test_order.c', 'stand_ins.c',
  dependencies: [job_rig, gpu_rig]), args: ['shm', 'gpu'], suite: 'job', timeout: 600)

program = executable('test_host_reduce', 'test_host_reduce.c', 'exercise.c', dependencies: job_rig)
test('host-reduce-shm', program, args: 'shm', suite: 'job', timeout: 600)

relink = executable('test_relink', 'test_relink.c', dependencies: job_rig)
counts_registrations = '-Wl,--wrap=ibv_reg_mr_iova2'
register = executable('test_register', 'test_register.c', dependencies: [job_rig, gpu_rig],
  link_args: counts_registrations)
register_on_stand_ins = executable('test_register_stand_ins', 'test_register.c', 'stand_ins.c',
  dependencies: [job_rig, gpu_rig], link_args: counts_registrations)
test('relink-tcp', relink, args: 'tcp', suite: 'job', timeout: 600)
foreach van : ['shm', 'tcp']
  test('register-' + van, register, args: van, suite: 'job', timeout: 600)
  test('register-gpu-' + van, register, args: [van, 'gpu'], suite: 'gpu', timeout: 600)
  test('register-stand-ins-' + van, register_on_stand_ins, args: [van, 'gpu'], suite: 'job',
    timeout: 600)
endforeach
test('register-relink-rdma', find_program('sh'),
  args: ['-c', '"$0" rdma && "$1" rdma', register, relink], suite: 'rdma', timeout: 600)

cut_rail = executable('test_cut_rail', 'test_cut_rail.c', dependencies: job_rig)
foreach how, suite : {'down': 'rdma', 'silent': ['rdma', 'long']}
  test('cut-rail-' + how, cut_rail, args: how, suite: suite, timeout: 600,
    env: {'RDMA_VM_OPTIONS': '--nics 4'})
endforeach

if have_cuda
  wrapped = ['cudaGetDeviceCount', 'cudaGetDevice', 'cudaDeviceGetPCIBusId', 'sv_gpu_open',
    'sv_reduce_gpu_load']
  test('nearest-nic', executable('test_nearest_nic', 'test_nearest_nic.c', dependencies: job_rig,
    link_args: '-Wl,--wrap=' + ',--wrap='.join(wrapped)), suite: 'rdma', timeout: 300)
endif

reshard_rig = declare_dependency(dependencies: [job_rig, naive],
  link_with: static_library('reshard-rig', 'reshard.c', dependencies: testing))
program = executable('test_reshard', 'test_reshard.c', dependencies: reshard_rig)
foreach van, suite : long_suite_of_van + {'rdma': 'rdma'}
  test('reshard-' + van, program, args: van, suite: suite, timeout: 600)
endforeach
on_gpu = executable('test_reshard_gpu', 'test_reshard_gpu.c', dependencies: [reshard_rig, gpu_rig])
on_stand_ins = executable('test_reshard_stand_ins', 'test_reshard_gpu.c', 'stand_ins.c',
  dependencies: [reshard_rig, gpu_rig])
foreach van : ['shm', 'tcp']
  test('reshard-gpu-' + van, on_gpu, args: van, suite: 'gpu', timeout: 600)
  test('reshard-stand-ins-' + van, on_stand_ins, args: van,
    suite: long_suite_of_van[van], timeout: 600)
endforeach

learner_rig = declare_dependency(dependencies: [job_rig, gpu_rig],
  link_with: [checkpoint_rig, static_library('learner-rig', 'learner.c', dependencies: testing)])
program = executable('test_rejoin', 'test_rejoin.c', dependencies: learner_rig)
foreach van, suite : long_suite_of_van
  test('rejoin-' + van, program, args: van, suite: suite, timeout: 600)
endforeach
foreach name : ['optimizers', 'checkpoints']
  source = 'test_' + name + '.c'
  program = executable('test_' + name, source, dependencies: learner_rig)
  on_stand_ins = executable('test_' + name + '_stand_ins', source, 'stand_ins.c',
    dependencies: learner_rig)
  foreach van, suite : long_suite_of_van
    test(name + '-' + van, program, args: van, suite: suite, timeout: 600,
      env: {'FIXTURE': checkpoint_fixture})
  endforeach
  test(name + '-stand-ins', on_stand_ins, args: ['shm', 'gpu'], suite: 'job', timeout: 600)
  foreach van : ['shm', 'tcp']
    test(name + '-gpu-' + van, program, args: [van, 'gpu'], suite: 'gpu', timeout: 600)
  endforeach
endforeach

memory_limit = executable('test_memory_limit', 'test_memory_limit.c', dependencies: job_rig)
foreach limit, van : {'v2': 'rdma', 'host': 'shm'}
  test('memory-limit-' + limit, memory_limit, args: [van, limit], timeout: 600,
    suite: limit == 'v2' ? 'rdma' : ['rdma', 'long'], env: {'RDMA_VM_OPTIONS': '--mem 384'})
endforeach
