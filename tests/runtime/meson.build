test('runtime', executable('test_runtime', 'test_runtime.c', dependencies: testing), suite: 'unit')
