# The tests run the trainers on the CPU, and nvcc takes a minute over each. CI's `programs` stage builds those parts.
if not have_examples or not have_cuda
  subdir_done()
endif

foreach name, library : {'mlp': mlp_model, 'embedding': embedding_math}
  host = get_variable(name + '_host')
  # Only main.cpp knows whether there is CUDA, so the other objects are the example's own.
  shared_sources = []
  foreach source : host['sources']
    if fs.name(source) != 'main.cpp'
      shared_sources += source
    endif
  endforeach
  program = executable(
    name,
    '../../examples' / name / 'main.cpp',
    objects: get_variable(name).extract_objects(shared_sources),
    link_with: library,
    dependencies: host['deps'],
    build_by_default: false,
  )
  set_variable(name, program)
endforeach
