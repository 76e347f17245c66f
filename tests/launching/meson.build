if not have_launcher
  left_out += {'launching': 'lockstep-run is turned off'}
  subdir_done()
endif

foreach script : ['loopback', 'networks', 'slurm']
  test('launching ' + script, find_program(script + '.sh'), args: [lockstep_run, scenario], suite: ['launching', 'plain'])
endforeach
