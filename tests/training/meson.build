training_tests = executable('training_tests', 'fused.cpp', 'host_only.cpp', dependencies: suite_dep, override_options: unity)
test('training', training_tests, suite: 'training')

if have_launcher
  test(
    'training on three processes',
    lockstep_run,
    args: ['--nproc-per-node', '3', training_tests, '--test-case=random models*', '--minimal'],
    suite: 'training',
  )
else
  left_out += {'training on three processes': 'no launcher'}
endif

# Linking with -Ofast also sets the processor to flush denormals to zero.
test(
  'training with -Ofast',
  executable('packed_tests', 'packed.cpp', dependencies: suite_dep, cpp_args: '-Ofast', link_args: '-Ofast'),
  suite: ['training', 'plain'],
)
