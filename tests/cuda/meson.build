cuda_suite = executable(
  'cuda_tests',
  'collectives.cpp',
  'discipline.cpp',
  'failures.cpp',
  'graphs.cpp',
  'kernels.cpp',
  dependencies: [suite_dep, standin_dep],
  override_options: unity,
)
test('cuda on stand-ins', cuda_suite, suite: 'cuda')
