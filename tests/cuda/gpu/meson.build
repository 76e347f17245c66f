# The programs of tests/run-gpu. No test depends on them, so only that script and a full build make them.

gpu_tests_main = static_library('gpu_tests_main', 'main.cpp', dependencies: test_dep, override_options: unoptimized)

print_stack = shared_module('print_stack', 'print_stack.cpp', override_options: unoptimized)
test('the runner of tests/run-gpu', find_program('runner_test.sh'), args: print_stack, suite: ['cuda', 'plain'])

# For a rehearsal.

rehearsal_dep = declare_dependency(compile_args: '-DTEST_REHEARSAL', dependencies: [test_dep, standin_backend_dep])
executable('rehearsed_tests', 'backend.cpp', 'step_cases.cpp', 'device_cases.cpp', '../shared_suites.cpp', link_with: gpu_tests_main, dependencies: rehearsal_dep, override_options: unity)
if json_dep.found()
  executable('rehearsed_faults', 'faults.cpp', dependencies: [rehearsal_dep, lockstep_checkpoint_compiled_dep], override_options: unoptimized)
endif
# Optimised, and the stand-ins with it, since a step goes over a hundred million elements.
executable(
  'rehearsed_step',
  'rehearsed_step.cpp',
  standin_sources,
  include_directories: [standin_includes, include_directories('../../../bench')],
  dependencies: test_dep,
  override_options: ['unity=on', 'optimization=2'],
)
if have_examples
  executable(
    'rehearsed_mlp',
    'rehearsed_mlp.cpp',
    mlp_host['sources'],
    cpp_args: '-DTRAINER_HAS_CUDA',
    link_args: '-Wl,--wrap=_ZN8lockstep14available_gpusEv',
    link_with: mlp_model,
    dependencies: [mlp_host['deps'], rehearsal_dep],
    override_options: unoptimized,
  )
endif

if not have_cuda
  subdir_done()
endif

# For a card.

as_cuda = ['-x', 'cu', '-DDOCTEST_CONFIG_SUPER_FAST_ASSERTS', separate_compilation]
gpu_test_dep = declare_dependency(dependencies: [lockstep_compiled_dep, lockstep_cuda_dep])
executable(
  'gpu_tests',
  cuda_objects.process('card_cases.cpp', extra_args: as_cuda),
  link_with: gpu_tests_main,
  dependencies: gpu_test_dep,
)
# With a flag that programs on libtorch need, so that the library is known to compile under it.
if json_dep.found()
  executable(
    'gpu_faults',
    cuda_objects.process('faults.cpp', extra_args: as_cuda + '--expt-relaxed-constexpr'),
    dependencies: [gpu_test_dep, lockstep_checkpoint_compiled_dep],
  )
endif

gpu_library_code = static_library('gpu_library_code', cuda_objects.process('../libraries/library.cpp', extra_args: ['-x', 'cu']))
foreach name : ['gpu_first', 'gpu_second']
  shared_module(name, link_whole: gpu_library_code, dependencies: lockstep_cuda_dep)
endforeach
executable('gpu_two_libraries', '../libraries/main.cpp', dependencies: dl)

if libtorch_cuda_dep.found()
  libtorch_flags = [
    '--expt-relaxed-constexpr',
    '-isystem=' + libtorch / 'include/torch/csrc/api/include',
    '-Xcompiler=-idirafter,' + libtorch / 'include',
  ]
  executable(
    'gpu_libtorch_tests',
    cuda_objects.process('backend.cpp', extra_args: as_cuda),
    cuda_objects.process('libtorch.cu', extra_args: as_cuda + libtorch_flags),
    link_with: gpu_tests_main,
    dependencies: [gpu_test_dep, libtorch_cuda_dep],
    build_by_default: false,
  )
endif
