order = executable('test_order', 'test_order.c', dependencies: [job_rig, gpu_rig])
foreach van, suite : long_suite_of_van
  test('order-' + van, order, args: van, suite: suite, timeout: 600)
endforeach
test('order-gpu', order, args: ['shm', 'gpu'], suite: 'gpu', timeout: 600)
test('order-stand-ins', executable('test_order_stand_ins', 'test_order.c', gpu_stand_ins,
  dependencies: [job_rig, gpu_rig]), args: ['shm', 'gpu'], suite: 'job', timeout: 600)

waits_rig = declare_dependency(dependencies: [job_rig, gpu_rig],
  link_args: '-Wl,--wrap=sv_request_send,--wrap=sv_region_flush')
test('waits-gpu', executable('test_gpu_waits', 'test_gpu_waits.c', dependencies: waits_rig),
  args: 'shm', suite: 'gpu', timeout: 300)
test('waits-stand-ins', executable('test_waits_stand_ins', 'test_gpu_waits.c', gpu_stand_ins,
  dependencies: waits_rig), args: 'shm', suite: ['job', 'slow'], timeout: 300)

test('callbacks', executable('test_callbacks', 'test_callbacks.c', dependencies: job_rig),
  args: 'tcp', suite: 'job', timeout: 120)
