rows_tests = files('on_host.cpp', 'on_standin.cpp')
test('rows', executable('rows_tests', rows_tests, dependencies: [standin_dep, suite_dep], override_options: unity), suite: 'rows')
