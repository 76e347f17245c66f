test('host', executable('host_tests', 'arithmetic.cpp', 'stream.cpp', dependencies: suite_dep, override_options: unity), suite: 'host')
