bench_cli11_dep = dependency('CLI11', required: get_option('bench'), include_type: 'system')
bench_json_dep = dependency('nlohmann_json', required: get_option('bench'), include_type: 'system')
if not bench_cli11_dep.found() or not bench_json_dep.found()
  subdir_done()
endif
bench_dep = declare_dependency(
  include_directories: ['.', examples_include],
  dependencies: [lockstep_dep, bench_cli11_dep, bench_json_dep],
)

foreach name : ['all_reduce', 'gradient_sync', 'overhead', 'sampler']
  if fs.exists(name + '.cpp')
    executable(name, name + '.cpp', dependencies: bench_dep)
  endif
endforeach

# On a GPU.

# Peers and floors.
