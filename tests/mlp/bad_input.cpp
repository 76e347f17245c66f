#include "workplace.hpp"

using namespace mlp_test;

namespace {

void check_refusal(const outcome& run, const std::string& message) {
  CAPTURE(message);
  CAPTURE(run.err);
  CHECK(run.status == 1);
  CHECK(run.mentions(message) == 1);
  CHECK(run.out.empty());
}

}  // namespace

TEST_CASE_FIXTURE(workplace, "a bad flag gives one message, under a launcher too") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"--bogus", "--bogus"},
      {"--batch-size 0", "--batch-size takes a whole number from 1"},
      {"--epochs -1", "--epochs takes a whole number"},
      {"--nproc-per-node 2.5", "--nproc-per-node takes a whole number"},
      {"--lr nan", "--lr takes a finite number"},
      {"--clip-norm 0", "--clip-norm takes a finite number above 0"},
      {"--precision fp8", "--precision takes fp32|bf16|fp16"},
      {"--reproducible --accumulate 2", "leave out --accumulate"},
      {"--wire int4", "--wire takes fp32|bf16|fp16|int8"},
      {"--reproducible --wire int8", "leave out --wire"},
      {"--reproducible --threads" + on(9), "8 leaves for 9 ranks"},
      {"--hidden 8,,8", "--hidden takes whole numbers from 1"},
      {"--hidden 8,0", "--hidden takes whole numbers from 1"},
      {"--hidden 8,", "--hidden takes whole numbers from 1"},
      {"--shard-weights --reproducible", "leave out --shard-weights"},
      {"--pipeline-stages 1 --reproducible", "leave out --pipeline-stages"},
      {"--shard-weights --pipeline-stages 2", "choose one"},
      {"--shard-weights --wire fp16", "leave out --wire fp16"},
      {"--shard-weights --wire int8", "leave out --wire int8"},
      {"--shard-group 1", "--shard-group needs --shard-weights"},
      {"--shard-weights --shard-group 2" + on(3), "--shard-group 2 does not divide the number of ranks, 3"},
      {"--pipeline-stages 2" + on(3), "--pipeline-stages 2 does not divide the number of ranks, 3"},
      {"--pipeline-stages 4", "is more than the model's 3 layers"},
      {"--micro-batches 8", "--micro-batches needs --pipeline-stages"},
      {"--checkpoint-every 5", "requires --checkpoint"},
      {"--save nowhere/weights", "cannot write in nowhere"},
      {"--save data", "not a file"},
      {"--checkpoint data/t10k-labels-idx1-ubyte", "Not a directory"},
  };
  for (const auto& each : cases) check_refusal(mlp(each.first), each.second);
  check_refusal(mlp("--device cuda", "CUDA_VISIBLE_DEVICES="), "no GPU was found");
  check_refusal(mlp("--lr x", "\"$LOCKSTEP_RUN\" --nproc-per-node 3"), "--lr takes");
}

TEST_CASE_FIXTURE(workplace, "a missing, truncated or mismatched data file gives one message that names it") {
  const std::string images = "data/train-images-idx3-ubyte";
  const std::string labels = "data/train-labels-idx1-ubyte";
  const auto refuses = [&](const std::string& name, const std::string& contents, const std::string& why) {
    const std::string good = test::read_file(*this / name);
    test::write_file(*this / name, contents);
    check_refusal(mlp(on(2)), name + " " + why);
    test::write_file(*this / name, good);
  };
  const std::string whole = test::read_file(*this / images);
  const std::string gzipped = shell("gzip -c " + images).out;
  std::string flipped = gzipped;
  flipped[flipped.size() - 6] ^= 1;
  refuses(images, "", "is cut short");
  refuses(images, whole.substr(0, 5000), "is cut short: it has 4984 of the 78400 bytes");
  refuses(images, whole + "x", "is longer than its header says");
  refuses(images, "<html>Not found</html>", "is not an IDX file");
  refuses(images, gzipped.substr(0, gzipped.size() - 3), "is cut short");
  refuses(images, flipped, "is a damaged gzip file");
  refuses(images, idx_file({0xffffffff, 28, 28}, "few"),
          "has a header that lists 3367254359280 bytes, more than the limit of 8 GiB");
  refuses(images, idx_file({9'000'000, 28, 28}, "few"), "is cut short");
  test::write_file(*this / "header", idx_file({9'000'000, 28, 28}, ""));
  refuses(images, shell("(cat header; head -c 20000000 /dev/zero) | gzip").out,
          "unpacks to more than the limit of 200 times its size");
  refuses(images, idx_file({0, 28, 28}, ""), "holds no images");
  refuses(images, idx_file({100, 2, 2}, std::string(400, 'x')), "holds an array of 100 x 2 x 2");
  refuses(labels, idx_file({99}, std::string(99, 1)), "holds 99 labels");
  refuses(labels, idx_file({100}, std::string(99, 1) + '\12'), "gives sample 99 the label 10");
  check_refusal(mlp(on(2) + "--data nowhere"), "cannot read the folder nowhere");
  check_refusal(mlp(on(2), "rm " + labels + ";"), "data has no train-labels-idx1-ubyte");
}

TEST_CASE_FIXTURE(workplace, "gzipped files and other spellings of their names give the same weights") {
  const weights right = train("--max-steps 1");
  const std::string respell =
      "gzip data/train-images*; gzip -k data/t10k-labels*; mv data/train-labels-idx1-ubyte "
      "data/train-labels.idx1-ubyte; "
      "mv data/t10k-images-idx3-ubyte data/other-test-images-idx3-ubyte;";
  CHECK(same_bits(train("--max-steps 1", respell), right));
}

TEST_CASE_FIXTURE(workplace, "torchvision's folders give the same weights, with gzipped files beside unpacked ones") {
  const weights right = train("--max-steps 1");
  shell(
      "mkdir -p root/MNIST && mv data root/MNIST/raw && cd root/MNIST/raw && gzip -k * && mv train-images-idx3-ubyte "
      "train-images.idx3-ubyte");
  CHECK(same_bits(train("--max-steps 1 --data root/MNIST/"), right));
  CHECK(same_bits(train("--max-steps 1 --data root"), right));
  check_refusal(mlp("--data root", "cp -r root/MNIST root/KMNIST;"), "give --data root/KMNIST or root/MNIST");
}

TEST_CASE_FIXTURE(workplace, "bad weights or a bad checkpoint give one message that names the file") {
  train("--max-steps 1 --checkpoint state");
  std::string swapped = test::read_file(*this / "weights");
  test::write_file(*this / "short", swapped.substr(0, swapped.size() - 1));
  test::write_file(*this / "swapped", swapped.replace(swapped.find("[512,784]"), 9, "[784,512]"));
  check_refusal(mlp(on(2) + "--init absent"), "cannot read absent");
  check_refusal(mlp(on(2) + "--init short"), "short is not a whole safetensors file");
  check_refusal(mlp(on(2) + "--init swapped"),
                "its \"fc1.weight\" is F32 [784, 512], and the model's is F32 [512, 784]");
  check_refusal(mlp(on(2) + "--checkpoint state --seed 1"), "was saved with 100 samples and --seed 0");
  check_refusal(mlp(on(2) + "--checkpoint state", "truncate -s 999 state/save-1/shared.safetensors;"),
                "state/save-1/shared.safetensors is damaged");
}
