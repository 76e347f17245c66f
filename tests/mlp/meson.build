if not have_examples or not have_launcher
  left_out += {'mlp': 'the examples or the launcher are not built'}
  subdir_done()
endif

disk_faults = shared_module(
  'disk_faults',
  'disk_faults.cpp',
  dependencies: dl,
  override_options: unoptimized,
)
test(
  'mlp',
  executable(
    'mlp_tests',
    'bad_input.cpp',
    'long_runs.cpp',
    'modes.cpp',
    'parameter_server.cpp',
    'recovery.cpp',
    'standin_gpus.cpp',
    'training.cpp',
    link_with: mlp_model,
    dependencies: [suite_dep, trainer_dep, autograd_dep, standin_backend_dep],
    override_options: unity,
  ),
  env: {
    'MLP': mlp.full_path(),
    'PARAMETER_SERVER': parameter_server.full_path(),
    'LOCKSTEP_RUN': lockstep_run.full_path(),
    'DISK_FAULTS': disk_faults.full_path(),
  },
  depends: [mlp, parameter_server, lockstep_run, disk_faults],
  suite: ['mlp', 'plain'],
  # Among the longest, so it starts early.
  priority: 1,
)
test('minimal', find_program('minimal.sh'), args: [minimal, lockstep_run], suite: ['mlp', 'plain'])
test('fashion-mnist', find_program('fashion_mnist.sh'), args: [mlp], suite: ['mlp', 'plain'], priority: 1)
