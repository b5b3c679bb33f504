control_rig = static_library('control-rig', 'rig.c', dependencies: testing)
foreach name : ['join', 'secret', 'requests', 'claims', 'attach', 'failure', 'limits', 'lobby']
  test('control_' + name,
    executable('test_' + name, 'test_' + name + '.c', link_with: control_rig, dependencies: testing),
    suite: name in ['attach', 'failure', 'lobby'] ? 'job' : 'unit', timeout: 180)
endforeach
