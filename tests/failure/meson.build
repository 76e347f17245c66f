scenario = executable('scenario', 'scenario.cpp', dependencies: test_dep, override_options: unoptimized)

# One program for every link, so that its calls are compiled once.
remote_scenario = executable(
  'remote_scenario',
  'remote_scenario.cpp',
  cpp_args: [have_ucx ? '-DTEST_HAS_UCX' : [], have_mpi ? '-DTEST_HAS_MPI' : []],
  dependencies: [test_dep, have_ucx ? lockstep_ucx_compiled_dep : [], have_mpi ? lockstep_mpi_compiled_dep : []],
  override_options: unoptimized,
)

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

survivor = []
stall_after_send = []
survivor_settings = {}
if json_dep.found()
  survivor = executable(
    'survivor',
    'survivor.cpp',
    cpp_args: have_ucx ? '-DTEST_HAS_UCX' : [],
    dependencies: [test_dep, lockstep_checkpoint_compiled_dep, have_ucx ? lockstep_ucx_compiled_dep : []],
    override_options: unoptimized,
  )
  survivor_settings = {'SURVIVOR': survivor.full_path()}
  if have_ucx
    stall_after_send = shared_module('stall_after_send', 'stall_after_send.cpp', dependencies: dl)
    survivor_settings += {'SURVIVOR_HAS_UCX': '1', 'STALL_AFTER_SEND': stall_after_send.full_path()}
  endif
else
  left_out += {'failure survival': 'no nlohmann/json'}
endif

failure_tests = executable(
  'failure_tests',
  'rows.cpp',
  'launcher.cpp',
  'preemption.cpp',
  'children.cpp',
  'soak.cpp',
  'remote_calls.cpp',
  json_dep.found() ? ['survival.cpp', 'survival_soak.cpp'] : [],
  dependencies: suite_dep,
  override_options: unity,
)
remote_programs = {'REMOTE_SCENARIO': remote_scenario.full_path(), 'LOCKSTEP_RUN': lockstep_run.full_path()}
test(
  'failure',
  failure_tests,
  env: remote_programs + survivor_settings + {'SCENARIO': scenario.full_path()},
  depends: [scenario, remote_scenario, survivor, stall_after_send, lockstep_run],
  suite: 'failure',
  priority: 1,
)
