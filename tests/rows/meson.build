rows_tests = executable(
  'rows_tests',
  'on_host.cpp',
  'on_gpu.cpp',
  json_dep.found() ? 'resuming.cpp' : [],
  dependencies: [standin_backend_dep, json_dep.found() ? checkpoint_suite_dep : suite_dep, networks_dep],
  override_options: unity,
)
test('rows', rows_tests, suite: 'rows')
test('rows in a group', rows_tests, env: in_group, suite: ['rows', 'plain'])
test('rows across hosts', rows_tests, args: ['--test-case=*shared_memory*', '--minimal'], env: unequal_hosts, suite: ['rows', 'plain'])
