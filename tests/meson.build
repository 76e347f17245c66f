if not cpp.has_header('doctest/doctest.h', required: get_option('tests'))
  subdir_done()
endif

# A suite is one translation unit, unoptimised: compiling the tests costs far more than running them.
unity = ['unity=on', 'optimization=0']
unoptimized = ['optimization=0']

# For a test program that has its own main, and for a suite.
test_dep = declare_dependency(
  include_directories: ['.', examples_include],
  # The second spares GCC a function for each std::move and std::forward.
  compile_args: ['-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS', cpp.get_supported_arguments('-ffold-simple-inlines')],
  dependencies: lockstep_compiled_dep,
)
doctest_main = static_library('doctest_main', 'support/main.cpp', override_options: unoptimized)
fast_linker = host_machine.cpu_family() == 'x86_64' ? cpp.first_supported_link_argument('-fuse-ld=lld', '-fuse-ld=gold') : []
suite_dep = declare_dependency(link_with: doctest_main, link_args: fast_linker, dependencies: test_dep)
checkpoint_suite_dep = declare_dependency(dependencies: [suite_dep, lockstep_checkpoint_compiled_dep, json_dep])
# For a test that compiles the library itself, as a program does by default. Those are in the suite `header-only`.
header_only_suite_dep = declare_dependency(
  include_directories: '.',
  compile_args: '-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS',
  link_with: doctest_main,
  dependencies: lockstep_dep,
)
# For a suite that also runs across hosts. See support/host_backend.hpp.
networks = static_library(
  'test_networks',
  'support/networks.cpp',
  cpp_args: have_ucx ? '-DTEST_HAS_UCX' : [],
  dependencies: [test_dep, lockstep_ucx_compiled_dep],
  override_options: unoptimized,
)
networks_dep = declare_dependency(link_with: networks, compile_args: '-DTEST_HAS_NETWORKS', dependencies: lockstep_ucx_compiled_dep)
# Of five ranks: two hosts of two and one of one, whose ranks are not in a row; and three ranks beside one.
unequal_hosts = {'TEST_HOSTS': 'ababc'}
ucx_on_loopback = {'UCX_TLS': 'tcp', 'UCX_NET_DEVICES': 'lo'}
through_ucx = {'TEST_HOSTS': 'abaac', 'TEST_UCX': '1'} + ucx_on_loopback
have_open_mpi = have_mpi and mpi_dep.name() == 'ompi-c' and find_program('mpirun.openmpi', required: false).found()
mpirun = find_program('support/mpirun.sh')
# See support/in_group.hpp.
in_group = {'TEST_IN_GROUP': '1'}

add_test_setup(
  'default',
  is_default: true,
  timeout_multiplier: 20,
  env: {'OMPI_ALLOW_RUN_AS_ROOT': '1', 'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1'},
)

# Suites that this machine cannot build, and why. Each is reported as skipped.
left_out = {}

dl = cpp.find_library('dl', required: false)

subdir('cuda/standin')
subdir('trainers')

foreach dir : [
  'core',
  'host',
  'job',
  'comm',
  'gradients',
  'training',
  'report',
  'data',
  'checkpoint',
  'groups',
  'modes',
  'remote',
  'failure',
  'launching',
  'mpi',
  'cuda',
  'adapters',
  'compile_errors',
  'autograd',
  'examples',
  'mlp',
  'rows',
  'ucx',
  'embedding',
  'arena',
  'docs',
  'libtorch',
  'release',
]
  if fs.exists(dir / 'meson.build')
    subdir(dir)
  endif
endforeach

sh = find_program('sh')
foreach name, reason : left_out
  # Meson builds the whole project for a selection of tests that depends on nothing.
  test(name, sh, args: ['-c', 'echo "skipped: $0"; exit 77', reason], depends: doctest_main, suite: name.split()[0])
endforeach
