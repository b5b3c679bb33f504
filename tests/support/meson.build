# What the tests of several folders share.
suite_lib = static_library('suite', 'stop.c', 'suite.c', 'fake_gpu.c', 'fake_nccl.c',
  'fake_program.c', 'fake_stream.c', 'guest.c', dependencies: [internal, check])
# Some tests call verbs that the library does not use, and so does not load.
testing = declare_dependency(link_with: suite_lib, dependencies: [internal, check, verbs])
if get_option('b_sanitize') == 'thread'
  testing = declare_dependency(dependencies: testing,
    link_whole: static_library('race-aids', 'ring_order.c', 'segments.c', dependencies: internal),
    link_args: '-Wl,--wrap=sv_shm_ring_put,--wrap=sv_shm_ring_peek,--wrap=shmat')
endif
gpu_stand_ins = files('stand_ins.c')

job_rig = declare_dependency(dependencies: testing,
  link_with: static_library('job-rig', 'job.c', 'trial.c', 'learner.c', dependencies: testing))
suite_of_van = {'shm': 'job', 'tcp': 'job', 'rdma': 'rdma'}
# Suite `repeat` runs the same store code as its shm twin, so the sanitizers leave it out.
# Suite `long` runs only when scripts/test is asked for it.
long_suite_of_van = suite_of_van + {'tcp': ['job', 'repeat'], 'rdma': ['rdma', 'long']}
# Suite `slow` has the slowest programs. scripts/test --quick leaves it and `repeat` out.
slow_suite_of_van = long_suite_of_van + {'shm': ['job', 'slow']}
commit_rig = declare_dependency(dependencies: job_rig, sources: files('commits.c'),
  link_args: '-Wl,--wrap=sv_request_send')
