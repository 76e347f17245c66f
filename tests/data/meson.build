data_tests = files('permutation.cpp', 'batch_sampler.cpp', 'weighted_sampler.cpp', 'length_samplers.cpp', 'loader.cpp')
test('data', executable('data_tests', data_tests, dependencies: suite_dep, override_options: unity), suite: 'data')
