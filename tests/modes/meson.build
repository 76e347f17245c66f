if not json_dep.found()
  left_out += {'modes': 'nlohmann/json was not found'}
  subdir_done()
endif

mode_tests = executable(
  'mode_tests',
  'on_host.cpp',
  'files.cpp',
  'on_gpu.cpp',
  dependencies: [checkpoint_suite_dep, networks_dep, standin_backend_dep],
  override_options: unity,
)
test('full sharding and pipelines', mode_tests, suite: 'modes', priority: 1)
test('full sharding and pipelines across hosts', mode_tests, args: ['--test-case=*shared_memory*', '--minimal'], env: unequal_hosts, suite: 'modes')
if have_launcher
  test(
    'full sharding and pipelines on processes',
    lockstep_run,
    args: ['--nproc-per-node', '5', mode_tests, '--test-case=*shared_memory*', '--minimal'],
    suite: 'modes',
  )
endif
