scenario = executable('scenario', 'scenario.cpp', dependencies: test_dep, override_options: unoptimized)

test('failure small /dev/shm', find_program('small_shm.sh'), args: scenario, suite: ['failure', 'plain'])

# With this, the scripts also compare the weights that the MLP saves.
short_training = have_examples ? [mlp, '--device', 'cpu', '--max-steps', '5'] : []

foreach launcher : ['torchrun', 'openmpi', 'mpich', 'slurm']
  test(
    'under ' + launcher,
    find_program('launchers.sh'),
    args: [launcher, scenario, short_training],
    suite: ['failure', 'plain'],
  )
endforeach

if not have_launcher
  left_out += {'failure rows': 'lockstep-run is turned off'}
  subdir_done()
endif

test(
  'failure',
  executable(
    'failure_tests',
    'rows.cpp',
    'launcher.cpp',
    'preemption.cpp',
    'children.cpp',
    'soak.cpp',
    dependencies: suite_dep,
    override_options: unity,
  ),
  env: {'SCENARIO': scenario.full_path(), 'LOCKSTEP_RUN': lockstep_run.full_path()},
  depends: [scenario, lockstep_run],
  suite: 'failure',
  priority: 1,
)
