test('embedded',
  executable('test_embedded', 'test_embedded.c', '../control/rig.c', dependencies: testing),
  suite: 'job', timeout: 120)
test('hosts', find_program('python3'), suite: ['job', 'repeat'], timeout: 600,
  args: [files('test_hosts.py'), shardvan_cli, examples['sum']],
  env: {'PYTHONPATH': meson.project_source_root() / 'scripts/lib', 'PYTHONDONTWRITEBYTECODE': '1'})
