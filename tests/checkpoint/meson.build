checkpoint_rig = static_library('checkpoint_rig', 'rig.c', dependencies: testing)
checkpoint_fixture = meson.current_source_dir() / 'format-1'
foreach name : ['slices', 'damage', 'saving']
  program = executable('test_checkpoint_' + name, 'test_' + name + '.c',
    link_with: checkpoint_rig, dependencies: testing)
  test('checkpoint-' + name, program, suite: 'unit', env: {'FIXTURE': checkpoint_fixture})
endforeach
