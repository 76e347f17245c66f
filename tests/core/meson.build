test('core', executable('core_tests', 'views.cpp', 'numbers.cpp', dependencies: suite_dep, override_options: unity), suite: 'core')
