if not have_examples or not icu_dep.found()
  left_out += {'embedding': 'no CLI11, nlohmann/json, zlib or ICU'}
  subdir_done()
endif

embedding_tests = executable(
  'embedding_tests',
  files('held_out.cpp', 'on_host.cpp', 'on_standin.cpp', 'reader.cpp', 'titles.cpp'),
  link_with: embedding_math,
  dependencies: [standin_backend_dep, suite_dep, example_dep, icu_dep],
  override_options: unity,
)
test('embedding', embedding_tests, suite: 'embedding')
test(
  'embedding reuse',
  find_program('reuse.sh'),
  args: [embedding, meson.project_source_root() / 'tests/release/stored'],
  suite: ['embedding', 'plain'],
)
if have_launcher
  test('embedding command', find_program('command.sh'), args: [embedding, lockstep_run], suite: ['embedding', 'plain'])
endif
