# Too slow to compile for tests/run: tests/libtorch/run builds and runs them.
if libtorch_dep.found() and json_dep.found()
  executable(
    'libtorch_tests',
    'adapter.cpp',
    'habits.cpp',
    'loader.cpp',
    'manual.cpp',
    'remote.cpp',
    'resuming.cpp',
    'sharded.cpp',
    'shared_layers.cpp',
    'steps.cpp',
    'streams.cpp',
    dependencies: [checkpoint_suite_dep, standin_backend_dep, libtorch_dep],
    override_options: unity,
    build_by_default: false,
  )
  executable(
    'libtorch_manual',
    custom_target(
      input: '../../docs/adapters.md',
      output: 'two_trainers.cpp',
      command: [find_program('two_trainers.sh'), '@INPUT@'],
      capture: true,
    ),
    dependencies: [lockstep_checkpoint_compiled_dep, libtorch_dep],
    override_options: unoptimized,
    build_by_default: false,
  )
endif
