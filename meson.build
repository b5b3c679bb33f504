project('shardvan', 'c',
  version: '0.2.0',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized', 'optimization=3'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-DSV_RELEASE="@0@"'.format(meson.project_version()),
  '-ffp-contract=off', # a fused multiply-add changes the bits
  '-fno-semantic-interposition',
  '-Wshadow', '-Wvla', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wpointer-arith',
  cc.get_supported_arguments('-Wno-format-truncation'), # messages are cut on purpose
  language: 'c',
)
if get_option('assertions')
  add_project_arguments('-DSV_ASSERTIONS', language: 'c')
endif

public_includes = include_directories('include')
includes = [public_includes, include_directories('.')]
missing = cc.has_header('utlist.h') ? [] : ['uthash-dev']
foreach library, debian : {'jansson': 'libjansson-dev', 'libsodium': 'libsodium-dev',
    'libzmq': 'libzmq3-dev', 'expat': 'libexpat1-dev', 'libibverbs': 'libibverbs-dev',
    'librdmacm': 'librdmacm-dev', 'libxxhash': 'libxxhash-dev'}
  missing += dependency(library, required: false).found() ? [] : [debian]
endforeach
if missing.length() > 0
  error('system libraries are missing. On Debian or Ubuntu: apt-get install pkg-config',
    ' '.join(missing))
endif
jansson = dependency('jansson')
sodium = dependency('libsodium')
deps = [dependency('threads'), cc.find_library('m'), jansson, sodium]

# Each folder adds to `sources` and `deps`, in the order in which they may include each other.
sources = []
subdir('src/base')
subdir('src/layout')
subdir('src/topo')
subdir('src/kernels')
subdir('src/device')
subdir('src/safetensors')
subdir('src/runtime')
subdir('transport')
subdir('ps')

internal_lib = static_library('shardvan-internal', sources,
  include_directories: includes, dependencies: deps, pic: true)
internal = declare_dependency(
  link_with: internal_lib, include_directories: includes, dependencies: deps)

subdir('cli')
if get_option('python') # a wheel has the package and the command, and nothing else
  subdir('python')
  subdir_done()
endif

subdir('include')
version_script = meson.current_source_dir() / 'include/shardvan.map'
shardvan_lib = shared_library('shardvan',
  link_whole: internal_lib,
  dependencies: deps,
  link_args: ['-Wl,--version-script=' + version_script],
  link_depends: version_script,
  version: meson.project_version(),
  install: true,
)
shardvan = declare_dependency(link_with: shardvan_lib, include_directories: public_includes)
import('pkgconfig').generate(
  name: 'shardvan',
  description: 'Parameter-server tensor transport over RDMA, shared memory and TCP',
  libraries: ['-L${libdir}', '-lshardvan'],
)

subdir('examples')
subdir('bench/peers')
subdir('tests/chaos')

check = dependency('check', required: get_option('tests'))
if check.found()
  subdir('tests')
endif
