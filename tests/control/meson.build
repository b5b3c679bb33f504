control_rig = static_library('control-rig', 'rig.c', dependencies: testing)
suites = {'attach': 'job', 'failure': ['job', 'slow'], 'pending': ['job', 'slow']}
foreach name : ['join', 'secret', 'requests', 'claims', 'attach', 'failure', 'limits', 'pending']
  test('control_' + name,
    executable('test_' + name, 'test_' + name + '.c', link_with: control_rig, dependencies: testing,
      link_args: name == 'join' ? '-Wl,--wrap=sv_socket_receive' : []),
    suite: suites.get(name, 'unit'), timeout: 180)
endforeach
