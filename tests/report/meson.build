if json_dep.found()
  report_suite = executable(
    'report_tests',
    'timer.cpp',
    'rules.cpp',
    'files.cpp',
    'live.cpp',
    dependencies: [suite_dep, standin_backend_dep, json_dep],
    override_options: unity,
  )
  test('report', report_suite, env: {'RECORDED_TIMINGS': meson.current_source_dir() / 'recorded'}, suite: 'report')
else
  left_out += {'report': 'no nlohmann/json'}
endif

# The script `plant` runs its other modes, on an idle machine, and needs it optimised.
planted = executable('planted', 'planted.cpp', dependencies: test_dep)
test('report of processes', find_program('processes.sh'), args: planted, suite: ['report', 'plain'])
