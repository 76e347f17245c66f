if json_dep.found()
  counter = executable(
    'counter',
    'counter.cpp',
    dependencies: [test_dep, lockstep_checkpoint_compiled_dep],
    override_options: unoptimized,
  )
  test(
    'checkpoint',
    executable(
      'checkpoint_tests',
      'checkpoint.cpp',
      'entries.cpp',
      'folders.cpp',
      'large_job.cpp',
      'outliving.cpp',
      'processes.cpp',
      'restless_tensors.cpp',
      'safetensors.cpp',
      'weights.cpp',
      dependencies: checkpoint_suite_dep,
      override_options: unity,
    ),
    env: {'COUNTER': counter.full_path()},
    depends: counter,
    suite: 'checkpoint',
    priority: 1,
  )
else
  left_out += {'checkpoint': 'no nlohmann/json'}
endif
