# shellcheck shell=bash disable=SC2154  # bench/run sets the variables
# The part of bench/run that times the trainers on libtorch beside Python's DDP.

# beside_ddp WORK NAME ARGUMENT...: the example and the peer of that name take the same arguments.
beside_ddp() {
  local step="{work: \"$1\", seconds: (.seconds / .steps)}"
  ours "$step | .who = \"lockstep\"" "$build_dir/examples/$2" --device cpu "${@:3}"
  GLIBC_TUNABLES=$keep_freed_memory record "$step | .who = \"PyTorch DDP\"" \
    torchrun_locally "$ranks" "$root/bench/peers/$2.py" "${@:3}"
}

prepare_vision() {
  can_run_vision=false
  if [[ $(libtorch_prefix) ]] && install_packages dataset-fashion-mnist; then
    build examples/vision
    can_run_vision=true
  else
    say "skipped: ResNet and VGG, which need libtorch and Fashion-MNIST"
  fi
}

run_vision() {
  $can_run_vision || return 0
  # The two are close, so this round gives a median.
  for _ in 1 2 3; do beside_ddp "ResNet step" vision --model resnet --max-steps 100; done
  beside_ddp "VGG step" vision --model vgg --max-steps 100
}

prepare_gpt2() {
  gpt2_files=()
  if [[ $(libtorch_prefix) ]] && "$python" "$root/examples/gpt2/prepare.py" /usr/share/common-licenses/GPL-{2,3} \
    --folder "$bench/distilgpt2" --tokens "$bench/tokens.safetensors" >&2; then
    build examples/gpt2
    gpt2_files=(--init "$bench/distilgpt2" --data "$bench/tokens.safetensors" --max-steps 8)
  else
    say "skipped: GPT-2, which needs libtorch, transformers and the download of distilgpt2"
  fi
}

run_gpt2() {
  ((${#gpt2_files[@]})) || return 0
  beside_ddp "GPT-2 step" gpt2 "${gpt2_files[@]}"
  ours '{work: "GPT-2 step", who: "--shard-optimizer", seconds: (.seconds / .steps)}' "$build_dir/examples/gpt2" \
    --device cpu "${gpt2_files[@]}" --shard-optimizer
}
