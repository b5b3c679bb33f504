# Suites: `unit` and `job` need nothing special; `gpu` and `rdma` skip without their device.
suite_lib = static_library('suite', 'support/stop.c', 'support/suite.c', 'support/fake_gpu.c',
  'support/fake_stream.c', 'support/guest.c', dependencies: [internal, check])
testing = declare_dependency(link_with: suite_lib, dependencies: [internal, check])
if get_option('b_sanitize') == 'thread'
  testing = declare_dependency(dependencies: testing,
    link_whole: static_library('ring-order', 'support/ring_order.c', dependencies: internal),
    link_args: '-Wl,--wrap=sv_shm_ring_put,--wrap=sv_shm_ring_peek')
endif

subdir('base')
subdir('layout')
subdir('topo')
subdir('device')
subdir('kernels')
subdir('safetensors')
subdir('transport')
subdir('checkpoint')
subdir('control')
subdir('ps')
subdir('exchange')
subdir('fuzz')
subdir('cli')
subdir('scripts')
subdir('hosts')
subdir('scale')
