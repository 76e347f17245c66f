docs_tests = executable('docs_tests', 'integrating.cpp', dependencies: suite_dep, override_options: unity)
test('docs', docs_tests, suite: ['docs', 'plain'])
test('snippets are compiled', find_program('snippets.sh'), depends: doctest_main, suite: ['docs', 'plain'])
