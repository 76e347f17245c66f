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

if not json_dep.found()
  left_out += {'release': 'no nlohmann/json'}
endif
if not have_mpi
  left_out += {'release mpi': 'no MPI'}
elif not have_open_mpi
  left_out += {'release mpirun': 'no Open MPI'}
endif

# The same sources in both ways of compiling.
foreach way, library : {
  'headers': {'base': header_only_suite_dep, 'mpi': get_variable('lockstep_mpi_dep', []), 'suite': 'header-only'},
  'compiled': {'base': checkpoint_suite_dep, 'mpi': lockstep_mpi_compiled_dep, 'suite': 'release'},
}
  suites = [library['suite'], 'plain']
  if json_dep.found()
    program = executable('release_' + way, release_sources, dependencies: [library['base'], release_deps], override_options: unity)
    test('release, ' + way, program, suite: suites)
  endif

  with_mpi = have_mpi ? declare_dependency(compile_args: '-DRELEASE_HAS_MPI', dependencies: library['mpi']) : []
  program = executable(
    'release_cuda_' + way,
    'cuda.cpp',
    dependencies: [library['base'], standin_dep, with_mpi],
    override_options: unoptimized,
  )
  test('release cuda, ' + way, program, suite: suites)

  if not have_mpi
    continue
  endif
  program = executable('release_mpi_' + way, 'mpi.cpp', dependencies: [library['base'], with_mpi], override_options: unoptimized)
  test('release mpi, ' + way, program, suite: suites)
  if 'release mpirun' not in left_out
    test('release mpirun, ' + way, mpirun, args: ['-n', '2', program, '--no-colors'], suite: suites)
  endif
endforeach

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
