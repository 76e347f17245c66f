training_tests = executable('training_tests', 'fused.cpp', 'host_only.cpp', 'int8.cpp', 'warnings.cpp', dependencies: [suite_dep, networks_dep], override_options: unity)
test('training', training_tests, suite: 'training')
test('training in a group', training_tests, args: ['--test-case=*shared_memory*', '--minimal'], env: in_group, suite: ['training', 'plain'])
test('training across hosts', training_tests, args: ['--test-case=*shared_memory*', '--minimal'], env: unequal_hosts, suite: 'training')

if have_launcher
  test(
    'training on processes',
    lockstep_run,
    args: ['--nproc-per-node', '5', training_tests, '--test-case=*shared_memory*', '--minimal'],
    suite: 'training',
  )
else
  left_out += {'training on processes': 'no launcher'}
endif

# Linking with -Ofast also sets the processor to flush denormals to zero.
test(
  'training with -Ofast',
  executable('packed_tests', 'packed.cpp', dependencies: header_only_suite_dep, cpp_args: ofast, link_args: ofast),
  suite: ['header-only', 'plain'],
)
