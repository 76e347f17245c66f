test('host', executable('host_tests', 'arithmetic.cpp', 'stream.cpp', 'vector_loops.cpp', dependencies: suite_dep, override_options: unity), suite: 'host')
