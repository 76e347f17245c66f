comm_tests = executable('comm_tests', 'shared_memory.cpp', 'mismatches.cpp', 'arguments.cpp', 'hosts.cpp', 'staging.cpp', dependencies: [suite_dep, networks_dep], override_options: unity)
test('comm', comm_tests, suite: 'comm')
test('comm in a group', comm_tests, args: ['--test-case=*shared_memory*', '--minimal'], env: in_group, suite: ['comm', 'plain'])
test('comm across hosts', comm_tests, args: ['--test-case=*shared_memory*', '--minimal'], env: unequal_hosts, suite: 'comm')

# Threads reach each other's memory, so only processes go through staging and the shared heap.
if have_launcher
  test(
    'comm on processes',
    lockstep_run,
    args: ['--nproc-per-node', '5', comm_tests, '--test-case=*shared_memory*', '--minimal'],
    suite: 'comm',
  )
else
  left_out += {'comm on processes': 'no launcher'}
endif

executable('large_count', 'large_count.cpp', dependencies: test_dep, build_by_default: false)
