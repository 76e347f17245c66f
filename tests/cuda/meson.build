cuda_suite = executable(
  'cuda_tests',
  'blocked_driver.cpp',
  'collectives.cpp',
  'discipline.cpp',
  'failures.cpp',
  'graphs.cpp',
  'int8.cpp',
  'kernels.cpp',
  'large.cpp',
  'misplaced.cpp',
  'nccl_endings.cpp',
  'nccl_launches.cpp',
  'nccl_standin.cpp',
  'remote.cpp',
  'shared_suites.cpp',
  'standin_rules.cpp',
  link_with: networks,
  dependencies: [suite_dep, standin_backend_dep],
  override_options: unity,
)
test('cuda on stand-ins', cuda_suite, suite: 'cuda', priority: 1)
test('cuda in a group', cuda_suite, args: ['--test-suite=shared', '--minimal'], env: in_group, suite: ['cuda', 'plain'])

faulty_rank = executable(
  'faulty_rank',
  'faulty_rank.cpp',
  cpp_args: json_dep.found() ? '-DTEST_HAS_CHECKPOINTS' : [],
  dependencies: [test_dep, standin_backend_dep, json_dep.found() ? lockstep_checkpoint_compiled_dep : []],
  override_options: unoptimized,
)
placed_rank = executable(
  'placed_rank',
  'placed_rank.cpp',
  dependencies: [test_dep, standin_backend_dep],
  override_options: unoptimized,
  export_dynamic: true,
)
test(
  'cuda steps and processes',
  executable(
    'cuda_step_tests',
    'allocator.cpp',
    json_dep.found() ? 'checkpoints.cpp' : [],
    'mistakes.cpp',
    'placement.cpp',
    'processes.cpp',
    'step_cost.cpp',
    json_dep.found() and have_launcher ? 'surviving.cpp' : [],
    'wire.cpp',
    dependencies: [json_dep.found() ? checkpoint_suite_dep : suite_dep, standin_backend_dep],
    override_options: unity,
  ),
  env: {
    'FAULTY_RANK': faulty_rank.full_path(),
    'PLACED_RANK': placed_rank.full_path(),
    'LOCKSTEP_RUN': have_launcher ? lockstep_run.full_path() : '',
  },
  depends: [faulty_rank, placed_rank, have_launcher ? lockstep_run : []],
  suite: 'cuda',
  priority: 1,
)
if not json_dep.found()
  left_out += {'cuda checkpoints': 'no nlohmann/json'}
endif

# One object in two libraries. The program exports the stand-ins to both, as one shared CUDA runtime would.
library_code = static_library(
  'library_code',
  'libraries/library.cpp',
  include_directories: standin_includes,
  dependencies: declare_dependency(include_directories: '..', dependencies: lockstep_dep),
  override_options: unoptimized,
)
test(
  'two libraries with the kernels',
  executable('two_libraries', 'libraries/main.cpp', link_whole: standin, dependencies: [test_dep, dl], export_dynamic: true),
  args: [shared_module('first', link_whole: library_code), shared_module('second', link_whole: library_code)],
  suite: ['header-only', 'plain'],
)

subdir('gpu')

if not have_cuda
  left_out += {'cuda Thrust adapter': 'no nvcc'}
  subdir_done()
endif

test(
  'Thrust adapter',
  executable(
    'thrust_tests',
    'thrust_on_host.cpp',
    cpp_args: '-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP',
    dependencies: [suite_dep, cuda_headers_dep],
    override_options: unoptimized,
  ),
  suite: ['cuda', 'plain'],
)
