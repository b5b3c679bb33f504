foreach name : ['rounds', 'versions', 'failures', 'backlog', 'delete', 'shared_pulls', 'relays']
  program = executable('test_' + name, 'test_' + name + '.c', dependencies: job_rig)
  foreach van, suite : suite_of_van
    test(name + '-' + van, program, args: van, suite: suite, timeout: 600)
  endforeach
endforeach
sets = executable('test_sets', 'test_sets.c', 'model.c', dependencies: job_rig)
foreach van, suite : slow_suite_of_van
  test('sets-' + van, sets, args: van, suite: suite, timeout: 600)
endforeach
test('input', executable('test_input', 'test_input.c', dependencies: job_rig), suite: 'job')

on_gpu = executable('test_store_gpu', 'test_gpu.c', dependencies: [job_rig, gpu_rig])
on_stand_ins = executable('test_store_stand_ins', 'test_gpu.c', gpu_stand_ins,
  dependencies: [job_rig, gpu_rig])
foreach van : ['shm', 'tcp']
  test('store-gpu-' + van, on_gpu, args: van, suite: 'gpu', timeout: 600)
  test('store-stand-ins-' + van, on_stand_ins, args: van,
    suite: slow_suite_of_van[van], timeout: 600)
endforeach

test('ordered-gpu', executable('test_ordered', 'test_ordered.c', dependencies: [job_rig, gpu_rig]),
  args: 'shm', suite: 'gpu', timeout: 600)
test('ordered-stand-ins', executable('test_ordered_stand_ins', 'test_ordered.c', gpu_stand_ins,
  dependencies: [job_rig, gpu_rig]), args: 'shm', suite: 'job', timeout: 600)

reshard_rig = declare_dependency(dependencies: [job_rig, naive],
  link_with: static_library('reshard-rig', 'reshard.c', dependencies: testing))
program = executable('test_reshard', 'test_reshard.c', dependencies: reshard_rig)
foreach van, suite : long_suite_of_van + {'rdma': 'rdma'}
  test('reshard-' + van, program, args: van, suite: suite, timeout: 600)
endforeach
on_gpu = executable('test_reshard_gpu', 'test_reshard_gpu.c', dependencies: [reshard_rig, gpu_rig])
on_stand_ins = executable('test_reshard_stand_ins', 'test_reshard_gpu.c', gpu_stand_ins,
  dependencies: [reshard_rig, gpu_rig])
foreach van : ['shm', 'tcp']
  test('reshard-gpu-' + van, on_gpu, args: van, suite: 'gpu', timeout: 600)
  test('reshard-stand-ins-' + van, on_stand_ins, args: van,
    suite: long_suite_of_van[van], timeout: 600)
endforeach

program = executable('test_optimizers', 'test_optimizers.c', dependencies: [commit_rig, gpu_rig])
foreach van, suite : long_suite_of_van
  test('optimizers-' + van, program, args: van, suite: suite, timeout: 600)
endforeach
foreach van : ['shm', 'tcp']
  test('optimizers-gpu-' + van, program, args: [van, 'gpu'], suite: 'gpu', timeout: 600)
endforeach
test('optimizers-stand-ins', executable('test_optimizers_stand_ins', 'test_optimizers.c',
  gpu_stand_ins, dependencies: [commit_rig, gpu_rig]), args: ['shm', 'gpu'], suite: 'job', timeout: 600)
