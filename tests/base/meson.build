test('clock', executable('test_clock', 'test_clock.c', dependencies: testing),
  suite: ['unit', 'slow'])
test('intervals', executable('test_intervals', 'test_intervals.c', dependencies: testing),
  suite: 'unit')
test('dict', executable('test_dict', 'test_dict.c', dependencies: testing), suite: 'unit')
test('settings', executable('test_settings', 'test_settings.c', dependencies: testing), suite: 'unit')
test('variables', find_program('python3'), args: [files('test_variables.py'), shardvan_cli],
  suite: 'unit')
test('cgroup', executable('test_cgroup', 'test_cgroup.c', dependencies: testing), suite: 'unit')
