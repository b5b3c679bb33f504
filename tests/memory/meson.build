test('loans', executable('test_loans', 'test_loans.c', dependencies: job_rig), args: 'shm',
  suite: 'job', timeout: 300)
test('frees-stand-ins', executable('test_frees_stand_ins', 'test_gpu_frees.c', gpu_stand_ins,
  dependencies: [job_rig, gpu_rig]), args: 'shm', suite: 'job', timeout: 300)

test('steps-gpu', executable('test_steps', 'test_steps.c', dependencies: [job_rig, gpu_rig]),
  args: 'shm', suite: 'gpu', timeout: 300)
test('steps-stand-ins', executable('test_steps_stand_ins', 'test_steps.c', gpu_stand_ins,
  dependencies: [job_rig, gpu_rig]), args: 'shm', suite: 'job', timeout: 300)

counts_registrations = '-Wl,--wrap=ibv_reg_mr_iova2'
register = executable('test_register', 'test_register.c', dependencies: [job_rig, gpu_rig],
  link_args: counts_registrations)
register_on_stand_ins = executable('test_register_stand_ins', 'test_register.c', gpu_stand_ins,
  dependencies: [job_rig, gpu_rig], link_args: counts_registrations)
foreach van : ['shm', 'tcp']
  test('register-' + van, register, args: van, suite: 'job', timeout: 600)
  test('register-gpu-' + van, register, args: [van, 'gpu'], suite: 'gpu', timeout: 600)
  test('register-stand-ins-' + van, register_on_stand_ins, args: [van, 'gpu'], suite: 'job',
    timeout: 600)
endforeach

register_once = executable('test_register_once', 'test_register_once.c', dependencies: job_rig)
test('register-once', register_once, args: 'rdma', suite: 'rdma', timeout: 600)
test('register-once-long', register_once, args: ['rdma', 'long'], suite: ['rdma', 'long'],
  timeout: 600, env: {'CK_TIMEOUT_MULTIPLIER': '4'})
test('register-once-rails', register_once, args: ['rdma', 'rails'], suite: ['rdma', 'long'],
  timeout: 600, env: {'RDMA_VM_OPTIONS': '--nics 4'})

memory_limit = executable('test_memory_limit', 'test_memory_limit.c', dependencies: job_rig)
foreach limit, van : {'v2': 'rdma', 'host': 'shm'}
  test('memory-limit-' + limit, memory_limit, args: [van, limit], timeout: 600,
    suite: limit == 'v2' ? 'rdma' : ['rdma', 'long'], env: {'RDMA_VM_OPTIONS': '--mem 384'})
endforeach
