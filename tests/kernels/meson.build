reduce_cases = static_library('reduce-cases', 'cases.c', 'rules.c', dependencies: testing)
foreach name : ['reduce_cpu', 'reducers']
  test(name, executable('test_' + name, 'test_' + name + '.c', link_with: reduce_cases,
    dependencies: testing), suite: 'unit', timeout: 180)
endforeach
test('reduce_gpu',
  executable('test_reduce_gpu', 'test_reduce_gpu.c', link_with: reduce_cases, dependencies: gpu_rig),
  suite: 'gpu', timeout: 180)
foreach name : ['copy_list', 'program']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: gpu_rig),
    suite: 'gpu', timeout: 180)
  test(name + '-stand-ins', executable('test_' + name + '_stand_ins', 'test_' + name + '.c',
    gpu_stand_ins, dependencies: gpu_rig), suite: 'unit')
endforeach
if have_cuda and get_option('gpu_archs').length() == 0
  test('gpu-code', find_program('python3'), suite: 'unit',
    args: [files('test_gpu_code.py'), shardvan_lib, nvcc.full_path()])
endif
