examples = {}
foreach name : ['sum', 'train']
  example = executable(name, name + '.c', dependencies: [shardvan, cc.find_library('m')])
  examples += {name: example}
  test(name, shardvan_cli, args: ['launch', '-w', '4', '-s', '2', '--', example],
    suite: 'job', timeout: 120)
endforeach
test('weight-sync', find_program('python3'), suite: 'job', timeout: 180,
  args: [files('../tests/examples/test_weight_sync.py'), shardvan_cli,
         executable('weight_sync', 'weight_sync.c', dependencies: shardvan)])
afd = executable('afd', 'afd.c', dependencies: [shardvan, cc.find_library('m')])
foreach job : [['1', '1', 'shm'], ['2', '2', 'shm'], ['3', '2', 'tcp'], ['2', '3', 'tcp']]
  test('afd-@0@x@1@-@2@'.format(job[0], job[1], job[2]), shardvan_cli, suite: 'job', timeout: 120,
    args: ['launch', '-w', job[0], '-s', job[1], '--van', job[2], '--server-cmd', afd, '--', afd])
endforeach
sign_server = executable('sign_server', 'sign_server.c',
  dependencies: [shardvan, cc.find_library('m')])
test('sign-server', shardvan_cli, suite: 'job', timeout: 120, args: ['launch', '-w', '4', '-s', '2',
  '--server-cmd', '"$SIGN_SERVER" serve', '--', sign_server],
  env: {'SIGN_SERVER': sign_server.full_path()})
