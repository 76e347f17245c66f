mpirun = find_program('mpirun.openmpi', required: false)
if not have_mpi or not mpirun.found() or mpi_dep.name() == 'mpich'
  left_out += {'mpi transport': 'no Open MPI', 'mpi rows': 'no Open MPI', 'mpi two hosts': 'no Open MPI'}
  subdir_done()
endif

mpi_test_dep = [test_dep, lockstep_mpi_dep]
mpi_scenario = executable('mpi_scenario', 'scenario.cpp', dependencies: mpi_test_dep, override_options: unoptimized)
mpi_tests = executable('mpi_tests', 'transport.cpp', dependencies: mpi_test_dep, override_options: unoptimized)

test(
  'mpi transport',
  mpirun,
  args: ['--oversubscribe', '--bind-to', 'none', '--mca', 'btl', 'self,vader', '-n', '4', mpi_tests, '--no-colors'],
  suite: ['mpi', 'plain'],
)

test(
  'mpi rows',
  executable('mpi_rows', 'rows.cpp', dependencies: suite_dep, override_options: unoptimized),
  env: {'SCENARIO': mpi_scenario.full_path(), 'MPIRUN': mpirun.full_path()},
  depends: mpi_scenario,
  suite: ['mpi', 'plain'],
)

test('mpi two hosts', find_program('two_hosts.sh'), args: [mpi_scenario, short_training], suite: ['mpi', 'plain'])
