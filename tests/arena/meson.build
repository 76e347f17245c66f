if have_examples and have_launcher and find_program('patch', required: false).found()
  test(
    'arena',
    find_program('ten_lines.sh'),
    args: [meson.project_source_root(), lockstep_run, arena, cpp.cmd_array()],
    suite: ['arena', 'plain'],
  )
else
  left_out += {'arena': 'no examples, or no patch'}
endif
