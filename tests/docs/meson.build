if json_dep.found()
  docs_tests = executable(
    'docs_tests',
    'checkpoints.cpp',
    'cuda.cpp',
    'data.cpp',
    'diagnosing.cpp',
    'embeddings.cpp',
    'groups.cpp',
    'integrating.cpp',
    'large_models.cpp',
    'launching.cpp',
    'weights.cpp',
    'recipes.cpp',
    dependencies: [checkpoint_suite_dep, standin_backend_dep],
    override_options: unity,
  )
  test('docs', docs_tests, suite: ['docs', 'plain'])
else
  left_out += {'docs': 'no nlohmann/json'}
endif
test('snippets are compiled', find_program('snippets.sh'), depends: doctest_main, suite: ['docs', 'plain'])
test('layers and headers are as described', find_program('layers.sh'), depends: doctest_main, suite: ['docs', 'plain'])
test('links resolve', find_program('links.sh'), depends: doctest_main, suite: ['docs', 'plain'])
if have_examples and have_launcher
  test(
    'tutorial',
    find_program('tutorial.sh'),
    args: [lockstep_run, tutorial, have_ucx ? 'hosts' : []],
    env: ucx_on_loopback,
    suite: ['docs', 'plain'],
  )
else
  left_out += {'docs tutorial': 'the examples or the launcher are not built'}
endif
