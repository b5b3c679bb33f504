# The Python package. It has the library inside, and exports none of it.
python = import('python').find_installation()
if not (add_languages('cpp', native: false, required: false) and
    python.dependency(required: false).found())
  error('the package needs a C++ compiler and Python.h. On Debian or Ubuntu:',
    'apt-get install g++ python3-dev')
endif
nanobind = run_command(python, '-c', 'import nanobind; print(nanobind.__path__[0])', check: true)
nanobind_dir = nanobind.stdout().strip()
nanobind_args = ['-DNB_COMPACT_ASSERTIONS', '-fno-strict-aliasing',
  '-isystem', nanobind_dir / 'include', '-isystem', nanobind_dir / 'ext/robin_map/include']
nanobind_lib = static_library('nanobind', nanobind_dir / 'src/nb_combined.cpp',
  cpp_args: nanobind_args, dependencies: python.dependency(), gnu_symbol_visibility: 'hidden',
  override_options: ['cpp_std=c++17', 'warning_level=0'], pic: true)

python.extension_module('_native',
  files('native/borrow.cpp', 'native/buffer.cpp', 'native/due.cpp',
    'native/exchange.cpp', 'native/layout.cpp',
    'native/linger.cpp', 'native/member.cpp', 'native/module.cpp', 'native/pool.cpp',
    'native/seal.cpp', 'native/store.cpp', 'native/training.cpp'),
  cpp_args: nanobind_args,
  dependencies: [internal, python.dependency()],
  link_with: nanobind_lib,
  link_args: '-Wl,--exclude-libs,ALL',
  override_options: ['cpp_std=c++17', 'optimization=2'],
  subdir: 'shardvan',
  install: true,
)

# Every package in this folder. install_subdir would add what a developer has left in them.
sources_found = run_command('env', '-C', meson.current_source_dir(), 'find', '.',
  '-name', '*.py', '-o', '-name', '*.pyi', '-o', '-name', 'py.typed', check: true)
foreach source : sources_found.stdout().strip().split('\n')
  python.install_sources(source, subdir: import('fs').parent(source.substring(2)), pure: false)
endforeach
