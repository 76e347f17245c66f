if json_dep.found()
  groups_tests = executable(
    'groups_tests',
    'training.cpp',
    'failures.cpp',
    dependencies: [checkpoint_suite_dep, standin_backend_dep],
    override_options: unity,
  )
  test('groups', groups_tests, suite: 'groups')
else
  left_out += {'groups': 'no nlohmann/json'}
endif
