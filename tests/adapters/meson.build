eigen_dep = dependency('eigen3', version: '>=3.4', required: false, include_type: 'system')
adapter_sources = []
if eigen_dep.found()
  adapter_sources += 'eigen.cpp'
else
  left_out += {'adapters eigen': 'no Eigen 3.4'}
endif
if cpp.has_header('dlpack/dlpack.h')
  adapter_sources += 'dlpack.cpp'
else
  left_out += {'adapters dlpack': 'no DLPack'}
endif

if adapter_sources.length() > 0
  adapters_tests = executable('adapters_tests', adapter_sources, dependencies: [suite_dep, eigen_dep], override_options: unity)
  test('adapters', adapters_tests, suite: 'adapters')
endif
