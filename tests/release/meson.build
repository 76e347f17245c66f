# What release 13832a7 promised; see support.hpp.

release_sources = files('host.cpp', 'stored.cpp')
release_deps = [json_dep, declare_dependency(compile_args: '-DRELEASE_STORED="@0@"'.format(meson.current_source_dir() / 'stored'))]
release_eigen_dep = dependency('eigen3', version: '>=3.4', required: false, include_type: 'system')
if release_eigen_dep.found()
  release_sources += files('eigen.cpp')
  release_deps += release_eigen_dep
else
  left_out += {'release eigen': 'no Eigen 3.4'}
endif
if cpp.has_header('dlpack/dlpack.h')
  release_sources += files('dlpack.cpp')
else
  left_out += {'release dlpack': 'no DLPack'}
endif

release_mpi_sources = files('mpi.cpp')
release_cuda_sources = files('cuda.cpp')
release_cuda_deps = [standin_dep]

if json_dep.found()
  release_tests = executable('release_tests', release_sources, dependencies: [suite_dep, release_deps], override_options: unity)
  test('release', release_tests, suite: ['release', 'plain'])
else
  left_out += {'release': 'no nlohmann/json'}
endif

if have_mpi
  release_cuda_deps += declare_dependency(compile_args: '-DRELEASE_HAS_MPI', dependencies: lockstep_mpi_dep)
  release_mpi_tests = executable(
    'release_mpi_tests',
    release_mpi_sources,
    dependencies: [suite_dep, lockstep_mpi_dep],
    override_options: unoptimized,
  )
  test('release mpi', release_mpi_tests, suite: ['release', 'plain'])
  release_mpirun = find_program('mpirun.openmpi', required: false)
  if release_mpirun.found() and mpi_dep.name() != 'mpich'
    test(
      'release mpirun',
      release_mpirun,
      args: ['--oversubscribe', '--bind-to', 'none', '--mca', 'btl', 'self,vader', '-n', '2', release_mpi_tests, '--no-colors'],
      suite: ['release', 'plain'],
    )
  else
    left_out += {'release mpirun': 'no Open MPI'}
  endif
else
  left_out += {'release mpi': 'no MPI'}
endif

release_cuda_tests = executable(
  'release_cuda_tests',
  release_cuda_sources,
  dependencies: [suite_dep, release_cuda_deps],
  override_options: unoptimized,
)
test('release cuda', release_cuda_tests, suite: ['release', 'plain'])

test(
  'release headers',
  find_program('headers.sh'),
  args: [meson.project_source_root() / 'include', cpp.cmd_array()],
  depends: doctest_main,
  suite: ['release', 'plain'],
)

if have_examples and have_launcher
  test('release programs', find_program('programs.sh'), args: [lockstep_run, mlp, embedding], suite: ['release', 'plain'])
else
  left_out += {'release programs': 'the examples or the launcher are not built'}
endif
