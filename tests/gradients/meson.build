test('gradients', executable('gradients_tests', 'plan.cpp', dependencies: suite_dep, override_options: unity), suite: 'gradients')
