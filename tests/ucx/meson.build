if not have_ucx or not have_launcher
  left_out += {'ucx': 'no UCX, or no launcher'}
  subdir_done()
endif

foreach name, program : {'comm': comm_tests, 'training': training_tests, 'rows': rows_tests}
  test(
    'ucx ' + name,
    lockstep_run,
    args: ['--nproc-per-node', '5', program, '--test-case=*shared_memory*', '--minimal'],
    env: through_ucx,
    suite: ['ucx', 'plain'],
  )
endforeach

ucx_scenario = executable('ucx_scenario', 'scenario.cpp', dependencies: [test_dep, lockstep_ucx_compiled_dep], override_options: unoptimized)
test(
  'ucx failures',
  executable('ucx_rows', 'rows.cpp', dependencies: suite_dep, override_options: unoptimized),
  env: ucx_on_loopback + {'SCENARIO': ucx_scenario.full_path(), 'LOCKSTEP_RUN': lockstep_run.full_path()},
  depends: [ucx_scenario, lockstep_run],
  suite: ['ucx', 'plain'],
)

test(
  'ucx failures of remote calls',
  failure_tests,
  args: ['--test-suite=remote', '--test-case-exclude=*nested call*', '--minimal'],
  env: ucx_on_loopback + remote_programs + {'SCENARIO_LINK': 'ucx', 'SOAK_ROUNDS': '5'},
  depends: [remote_scenario, lockstep_run],
  suite: ['ucx', 'plain'],
)

test('ucx two hosts', find_program('two_hosts.sh'), args: [lockstep_run, ucx_scenario, remote_scenario, short_training], env: survivor_settings, depends: survivor, suite: ['ucx', 'plain'], priority: 1)
