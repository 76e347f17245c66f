if not have_open_mpi
  left_out += {'mpi transport': 'no Open MPI', 'mpi rows': 'no Open MPI', 'mpi two hosts': 'no Open MPI'}
  subdir_done()
endif

mpi_test_dep = [test_dep, lockstep_mpi_compiled_dep]
mpi_scenario = executable('mpi_scenario', 'scenario.cpp', dependencies: mpi_test_dep, override_options: unoptimized)
mpi_tests = executable('mpi_tests', 'transport.cpp', dependencies: mpi_test_dep, override_options: unoptimized)

on_four = ['-n', '4', mpi_tests, '--no-colors']
test('mpi transport', mpirun, args: on_four, suite: ['mpi', 'plain'])
test('mpi in a group', mpirun, args: [on_four, '--test-case=*over_mpi*', '--minimal'], env: in_group, suite: ['mpi', 'plain'])

test(
  'mpi rows',
  executable('mpi_rows', 'rows.cpp', dependencies: suite_dep, override_options: unoptimized),
  env: {
    'SCENARIO': mpi_scenario.full_path(),
    'REMOTE_SCENARIO': remote_scenario.full_path(),
    'MPIRUN': mpirun.full_path(),
    'LOCKSTEP_RUN': have_launcher ? lockstep_run.full_path() : '',
  },
  depends: [mpi_scenario, remote_scenario, have_launcher ? lockstep_run : []],
  suite: ['mpi', 'plain'],
  priority: 1,
)

test('mpi two hosts', find_program('two_hosts.sh'), args: [mpi_scenario, short_training], suite: ['mpi', 'plain'])

test('link down as a job ends', find_program('../failure/link_down.sh'), args: [mpi_scenario, 'briefly'], suite: ['mpi', 'plain'])
