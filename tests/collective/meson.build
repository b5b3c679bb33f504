groups = executable('test_groups', 'test_groups.c', 'exercise.c', dependencies: [job_rig, gpu_rig])
groups_on_stand_ins = executable('test_groups_stand_ins', 'test_groups.c', 'exercise.c',
  gpu_stand_ins, dependencies: [job_rig, gpu_rig])
foreach van, suite : long_suite_of_van
  test('groups-' + van, groups, args: van, suite: suite, timeout: 600)
endforeach
foreach van : ['shm', 'tcp']
  test('groups-gpu-' + van, groups, args: [van, 'gpu'], suite: 'gpu', timeout: 600)
  test('groups-stand-ins-' + van, groups_on_stand_ins, args: [van, 'gpu'],
    suite: long_suite_of_van[van], timeout: 600)
endforeach
foreach name : ['stages']
  program = 'test_' + name.underscorify()
  stage_sources = [program + '.c', 'stages.c', 'exercise.c']
  test(name + '-gpu', executable(program, stage_sources, dependencies: [job_rig, gpu_rig]),
    args: 'shm', suite: 'gpu', timeout: 900)
  test(name + '-stand-ins', executable(program + '_stand_ins', stage_sources, gpu_stand_ins,
    dependencies: [job_rig, gpu_rig]), args: 'shm', suite: 'job', timeout: 600)
endforeach
messages = executable('test_messages', 'test_messages.c', 'exercise.c',
  dependencies: [job_rig, gpu_rig])
foreach van, suite : long_suite_of_van
  test('messages-' + van, messages, args: van, suite: suite, timeout: 300)
endforeach
test('messages-gpu', messages, args: ['shm', 'gpu'], suite: 'gpu', timeout: 300)
test('messages-stand-ins', executable('test_messages_stand_ins', 'test_messages.c', 'exercise.c',
  gpu_stand_ins, dependencies: [job_rig, gpu_rig]), args: ['shm', 'gpu'], suite: 'job', timeout: 300)
stream_sources = ['test_message_streams.c']
message_streams = executable('test_message_streams', stream_sources,
  dependencies: [job_rig, gpu_rig])
test('message-streams-gpu', message_streams, args: ['shm', 'gpu'], suite: 'gpu', timeout: 300)
test('message-streams-stand-ins', executable('test_message_streams_stand_ins', stream_sources,
  gpu_stand_ins, dependencies: [job_rig, gpu_rig]), args: ['shm', 'gpu'], suite: 'job', timeout: 300)
