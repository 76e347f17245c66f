# The tests run the trainers on the CPU, and nvcc takes a minute over each. CI's `programs` stage builds those parts.
if have_examples and have_cuda
  mlp = executable('mlp', mlp_host['sources'], link_with: mlp_model, dependencies: mlp_host['deps'], build_by_default: false)
  embedding = executable(
    'embedding',
    embedding_host['sources'],
    link_with: embedding_math,
    dependencies: embedding_host['deps'],
    build_by_default: false,
  )
endif
