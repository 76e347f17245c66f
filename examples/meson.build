# Every program is declared here, with no subdir(): a build folder examples/mlp would take the place of the program.

examples_include = include_directories('.')
cli11_dep = dependency('CLI11', required: get_option('examples'), include_type: 'system')
json_dep = dependency('nlohmann_json', required: get_option('examples'), include_type: 'system')
zlib_dep = dependency('zlib', required: get_option('examples'))
have_examples = cli11_dep.found() and json_dep.found() and zlib_dep.found()
example_dep = declare_dependency(
  include_directories: examples_include,
  dependencies: [lockstep_dep, cli11_dep, json_dep, zlib_dep],
)

launcher_cli11_dep = dependency('CLI11', required: get_option('launcher'), include_type: 'system')
have_launcher = launcher_cli11_dep.found()
if have_launcher
  # It only waits, so optimising it would add to every build and gain nothing.
  lockstep_run = executable(
    'lockstep-run',
    'launcher/main.cpp',
    dependencies: [lockstep_dep, launcher_cli11_dep],
    override_options: ['optimization=0'],
    install: true,
  )
endif

if not have_examples
  subdir_done()
endif

# What the trainers share. None of it is hot, and CLI11 takes long to optimise.
trainer_common = static_library(
  'trainer_common',
  'common/epochs.cpp',
  'common/launch.cpp',
  'common/progress.cpp',
  dependencies: example_dep,
  link_whole: static_library('trainer_flags', 'common/options.cpp', dependencies: example_dep, override_options: ['optimization=0']),
  override_options: ['unity=on', 'optimization=1'],
  build_by_default: false,
)
trainer_dep = declare_dependency(link_with: trainer_common, dependencies: example_dep)

# The smallest trainer.

# The MLP.

# The ratings model.

# The arena trainer.
