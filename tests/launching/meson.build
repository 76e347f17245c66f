if not have_launcher
  left_out += {'launching': 'lockstep-run is turned off'}
  subdir_done()
endif

foreach script : ['loopback', 'networks']
  test('launching ' + script, find_program(script + '.sh'), args: [lockstep_run, scenario], suite: ['launching', 'plain'])
endforeach

test(
  'launching slurm',
  find_program('slurm.sh'),
  args: [lockstep_run, scenario, have_ucx and have_examples ? [short_training, '--reproducible'] : []],
  suite: ['launching', 'plain'],
)
