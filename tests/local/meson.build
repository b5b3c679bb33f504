program = executable('test_host_reduce', 'test_host_reduce.c', '../collective/exercise.c',
  dependencies: job_rig)
test('host-reduce-shm', program, args: 'shm', suite: 'job', timeout: 600)
