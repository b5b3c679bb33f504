program = executable('test_host_reduce', 'test_host_reduce.c', '../collective/exercise.c',
  dependencies: job_rig)
test('host-reduce-shm', program, args: 'shm', suite: 'job', timeout: 600)
test('local-stage', executable('test_stage', 'test_stage.c', dependencies: testing), suite: 'unit',
  timeout: 120)
