if json_dep.found()
  test(
    'checkpoint',
    executable(
      'checkpoint_tests',
      'checkpoint.cpp',
      'safetensors.cpp',
      'weights.cpp',
      dependencies: checkpoint_suite_dep,
      override_options: unity,
    ),
    suite: 'checkpoint',
  )
else
  left_out += {'checkpoint': 'no nlohmann/json'}
endif
