test('cursor', executable('test_cursor', 'test_cursor.c', dependencies: testing), suite: 'unit')
test('exec', executable('test_exec', 'test_exec.c', dependencies: rig), suite: 'job')
test('queue', executable('test_queue', 'test_queue.c', dependencies: job_rig), args: 'shm',
  suite: 'job', timeout: 300)
