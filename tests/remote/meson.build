remote_tests = executable(
  'remote_tests',
  'backward.cpp',
  'calls.cpp',
  'manual.cpp',
  'objects.cpp',
  dependencies: [suite_dep, networks_dep],
  override_options: unity,
)
on_any_link = ['--test-case=*shared_memory*', '--minimal']
test('remote calls', remote_tests, suite: 'remote')
test('remote calls across hosts', remote_tests, args: on_any_link, env: unequal_hosts, suite: 'remote')
if have_launcher
  test('remote calls on processes', lockstep_run, args: ['--nproc-per-node', '5', remote_tests, on_any_link], suite: 'remote')
  if have_ucx
    test(
      'remote calls through UCX',
      lockstep_run,
      args: ['--nproc-per-node', '5', remote_tests, on_any_link],
      env: through_ucx,
      suite: ['remote', 'plain'],
    )
  endif
endif

# A program of its own, since it replaces operator new.
test('remote messages', executable('remote_parsers', 'parsers.cpp', dependencies: suite_dep, override_options: unoptimized), suite: 'remote')
