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
messages = executable('test_messages', 'test_messages.c', 'exercise.c',
  dependencies: [job_rig, gpu_rig])
foreach van, suite : long_suite_of_van
  test('messages-' + van, messages, args: van, suite: suite, timeout: 300)
endforeach
test('messages-gpu', messages, args: ['shm', 'gpu'], suite: 'gpu', timeout: 300)
test('messages-stand-ins', executable('test_messages_stand_ins', 'test_messages.c', 'exercise.c',
  gpu_stand_ins, dependencies: [job_rig, gpu_rig]), args: ['shm', 'gpu'], suite: 'job', timeout: 300)
foreach name : ['streams', 'places', 'graphs']
  program = 'test_message_' + name
  test('message-' + name + '-gpu', executable(program, program + '.c',
    dependencies: [job_rig, gpu_rig]), args: ['shm', 'gpu'], suite: 'gpu', timeout: 300)
  test('message-' + name + '-stand-ins', executable(program + '_stand_ins', program + '.c',
    gpu_stand_ins, dependencies: [job_rig, gpu_rig]), args: ['shm', 'gpu'], suite: 'job',
    timeout: 300)
endforeach
# Each of these runs its checks in one job for each placement of the members.
placement_rig = declare_dependency(dependencies: [job_rig, gpu_rig],
  link_with: static_library('placement-rig', 'placements.c', 'exercise.c', dependencies: testing))
foreach name : ['order', 'streams', 'graphs', 'sizes', 'failures', 'deaths']
  program = 'test_gpu_' + name
  test('collective-' + name + '-gpu', executable(program, program + '.c',
    dependencies: placement_rig), args: 'shm', suite: 'gpu', timeout: 600)
  test('collective-' + name + '-stand-ins', executable(program + '_stand_ins', program + '.c',
    gpu_stand_ins, dependencies: placement_rig), args: 'shm',
    suite: name == 'sizes' ? ['job', 'slow'] : 'job', timeout: 600)
endforeach
test('stages-gpu', executable('test_stages', 'test_stages.c', dependencies: placement_rig),
  args: 'shm', suite: 'gpu', timeout: 900)
test('stages-stand-ins', executable('test_stages_stand_ins', 'test_stages.c', gpu_stand_ins,
  dependencies: placement_rig), args: 'shm', suite: 'job', timeout: 600)
