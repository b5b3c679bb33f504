test('checks', find_program('python3'), args: files('test_checks.py'), suite: 'unit')
test('layers', find_program('python3'), args: files('test_layers.py'), suite: 'unit', timeout: 120)
test('guest', find_program('python3'), args: files('test_guest.py'), suite: 'unit', timeout: 120)
test('docs', find_program('python3'), args: files('test_docs.py'), suite: 'unit', timeout: 120)
