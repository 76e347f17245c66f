compile = cpp.cmd_array() + ['-std=c++17', '-fsyntax-only', '-I' + meson.project_source_root() / 'include']
test('no mistake', find_program('env'), args: [compile, files('mistakes.cpp')], depends: doctest_main, suite: ['compile_errors', 'plain'])

expect_error = find_program('expect_error.sh')
foreach source, mistakes : {
  'mistakes.cpp': {
    'NO_TRAITS': 'specialise lockstep::tensor_traits',
    'VIEW_NOT_STATIC': 'static auto view',
    'WRONG_RESULT': 'must return lockstep::host_view',
    'BARE_POINTER': 'a pointer has no size',
    'UNKNOWN_ELEMENT': 'specialise lockstep::dtype_traits',
    'WRONG_ELEMENT_SIZE': 'a dtype of another size',
  },
  'remote_mistakes.cpp': {
    'POINTER_PARAMETER': 'a pointer or a view means nothing on another rank',
    'POINTER_IN_STRUCT': 'a pointer or a view means nothing on another rank',
    'WRITABLE_REFERENCE': 'declare the parameter by value, and return it',
    'UNFIT_HANDLER': 'the handler does not fit the signature',
  },
}
  foreach mistake, message : mistakes
    test(
      'mistake ' + mistake.to_lower(),
      expect_error,
      args: [message, compile, files(source), '-D' + mistake],
      suite: ['compile_errors', 'plain'],
    )
  endforeach
endforeach
