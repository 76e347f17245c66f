// Feeds any bytes to the parser of frames and the codecs, as a rank's service does. They may refuse with
// lockstep::error, and may do nothing else.
#pragma once

#include <algorithm>
#include <map>
#include <stdexcept>

#include "lockstep/detail/remote/call_failure.hpp"
#include "lockstep/detail/remote/frame.hpp"
#include "lockstep/remote/handle.hpp"

namespace message_fuzzing {

/// Of any dtype and layout, in the memory that it is told to have.
struct any_tensor {
  std::string bytes;
  lockstep::tensor_view like;
};

}  // namespace message_fuzzing

template <>
struct lockstep::tensor_traits<message_fuzzing::any_tensor> {
  static tensor_view view(message_fuzzing::any_tensor& tensor) {
    const tensor_view& like = tensor.like;
    if (!like.defined()) return {};
    std::vector<std::size_t> extents;
    std::vector<std::size_t> strides;
    for (std::size_t i = 0; i < like.dimensions(); ++i) {
      extents.push_back(like.extent(i));
      strides.push_back(like.stride(i));
    }
    return tensor_view(tensor.bytes.data(), like.size(), like.type(), like.memory()).with_shape(extents, strides);
  }
  static void create(message_fuzzing::any_tensor& tensor, const tensor_view& like) {
    tensor.bytes.resize(like.size_bytes());
    tensor.like = like;
  }
};

namespace message_fuzzing {

namespace rpc = lockstep::detail::rpc;

/// The least that a service accepts.
constexpr std::size_t limit = 64 * 1024;

inline void expect(bool holds, const char* broken) {
  if (!holds) throw std::logic_error(broken);
}

struct point {
  float x;
  std::int32_t y;
};

struct record {
  bool flag;
  std::string name;
  std::vector<point> points;
  std::optional<std::array<double, 200>> large;
  std::vector<bool> bits;
};

struct tree {
  std::int16_t value;
  std::vector<tree> children;
};

using tables = std::map<std::string, std::map<int, std::vector<std::string>>>;
using tensors = std::pair<std::vector<any_tensor>, lockstep::tensor_view>;
using handles = std::vector<lockstep::remote::handle<tree>>;

/// Its GPU's memory is the host's.
struct pretended_gpu final : rpc::gpu_copier {
  void make_current() override {}
  void download(void* to, const void* from, std::size_t bytes) override { upload(to, from, bytes); }
  void upload(void* to, const void* from, std::size_t bytes) override {
    if (bytes != 0) std::memcpy(to, from, bytes);
  }
};

inline const rpc::message_rules& rules() {
  static pretended_gpu gpu;
  static const rpc::message_rules chosen{nullptr, &gpu, limit};
  return chosen;
}

inline std::string frame_of(rpc::frame_header header, std::string_view body, std::string_view bulk = {}) {
  header.body_bytes = body.size();
  header.bulk_bytes = bulk.size();
  return lockstep::detail::wire_writer().put(header).bytes() + std::string(body) + std::string(bulk);
}

/// A value of one of the types above.
struct value {
  virtual ~value() = default;
  virtual void read(rpc::message_reader& in) = 0;
  virtual void write(rpc::message_writer& out) const = 0;

  /// A call whose `name_hash` is `type`.
  std::string frame(std::size_t type) const {
    rpc::message_writer out(rules());
    write(out);
    for (const rpc::any_handle& each : out.handles) out.put(rpc::handle_record{0, each->object, 0});
    std::string bulk;
    for (const rpc::piece& each : out.bulk) bulk.append(static_cast<const char*>(each.data), each.bytes);
    rpc::frame_header header;
    header.handles = static_cast<std::uint32_t>(out.handles.size());
    header.name_hash = type;
    return frame_of(header, out.body, bulk);
  }
};

template <class T>
struct value_of final : value {
  static std::unique_ptr<value> make() { return std::make_unique<value_of>(); }
  void read(rpc::message_reader& in) override { rpc::get(in, held); }
  void write(rpc::message_writer& out) const override { rpc::put(out, held); }
  T held{};
};

constexpr std::array makers{value_of<record>::make, value_of<tree>::make, value_of<tables>::make,
                            value_of<tensors>::make, value_of<handles>::make};

/// Reads each frame as the type that its `name_hash` picks, and writes it again.
class receiver final : public rpc::frame_receiver {
 public:
  /// Empty for a frame whose contents were refused.
  std::vector<std::string> frames;
  bool stream_was_refused = false;

  /// `cuts` seeds the sizes of the pieces. At 0 there is one.
  receiver(std::string_view bytes, std::uint64_t cuts) {
    rpc::frame_parser parser;
    try {
      for (std::uint64_t turn = 0; !bytes.empty(); ++turn) {
        const std::uint64_t drawn = lockstep::detail::fold(cuts, turn);
        const std::string_view part =
            bytes.substr(0, cuts == 0 ? bytes.size() : 1 + drawn / 4 % (drawn % 4 == 0 ? 2000 : 40));
        // A copy, so that a sanitizer sees a read past a piece, or after its time.
        const std::vector<char> piece(part.begin(), part.end());
        parser.feed({piece.data(), piece.size()}, 0, limit, *this);
        bytes.remove_prefix(part.size());
      }
    } catch (const lockstep::error&) {
      stream_was_refused = true;
    }
  }

  bool refused_any() const { return stream_was_refused || std::count(frames.begin(), frames.end(), "") != 0; }

 private:
  void open_frame(int /*sender*/, const rpc::frame_header& header, std::string_view body,
                  std::vector<rpc::place>& bulk) override {
    expect(body.size() == header.body_bytes && body.size() + header.bulk_bytes <= limit, "a frame is past the limit");
    const std::string_view values = body.substr(0, body.size() - header.handles * sizeof(rpc::handle_record));
    std::vector<rpc::any_handle> named;
    for (lockstep::detail::wire_reader in(body.substr(values.size())); !in.done();)
      named.emplace_back(std::make_shared<rpc::reference>())->object = in.get<rpc::handle_record>().object;
    if (header.kind == rpc::frame_kind::failure) {
      written_ = frame_of({rpc::frame_kind::failure}, rpc::call_failure::decode(values).encode());
      return;
    }
    arriving_ = makers.at(header.name_hash % makers.size())();
    rpc::message_reader in(rules(), values, header.bulk_bytes, named, bulk, rest_,
                           header.kind == rpc::frame_kind::call);
    try {
      arriving_->read(in);
      in.require_end();
    } catch (const lockstep::error&) {
      bulk.clear();
      arriving_.reset();
      return;
    }
    std::size_t placed = 0;
    for (const rpc::place& each : bulk) placed += each.bytes;
    expect(placed == header.bulk_bytes, "the bulk does not fill its places");
  }

  void close_frame(int /*sender*/, const rpc::frame_header& header) override {
    if (arriving_) {
      rest_.finish();
      written_ = arriving_->frame(header.name_hash % makers.size());
    }
    frames.push_back(std::exchange(written_, {}));
    arriving_.reset();
    rest_ = {};
  }

  std::unique_ptr<value> arriving_;
  rpc::message_rest rest_;
  std::string written_;
};

/// Whether all was taken. The cuts must not matter, and what was taken must come back unchanged if it is sent on.
inline bool feed(std::string_view bytes, std::uint64_t cuts) {
  const receiver whole(bytes, 0);
  const receiver in_pieces(bytes, cuts);
  expect(whole.frames == in_pieces.frames && whole.stream_was_refused == in_pieces.stream_was_refused,
         "the cuts changed what was read");
  for (const std::string& each : whole.frames) {
    // A handle that is named twice is written twice, so a frame may grow.
    if (each.empty() || each.size() > limit) continue;
    const receiver again(each, 0);
    expect(again.frames.size() == 1 && again.frames[0] == each, "a value changed when it was sent on");
  }
  return !whole.refused_any();
}

template <class T>
std::string sound_frame(std::size_t type, T held) {
  value_of<T> made;
  made.held = std::move(held);
  return made.frame(type);
}

/// One for each of `makers`, and a failure.
inline std::vector<std::string> sound_frames() {
  using lockstep::dtype;
  using lockstep::memory_kind;
  const auto tensor = [](std::size_t rows, dtype type, memory_kind memory) {
    const lockstep::tensor_view flat(static_cast<void*>(nullptr), rows * 3, type, memory);
    return any_tensor{std::string(flat.size_bytes(), 't'), flat.with_shape({rows, 3}, {1, rows})};
  };
  const auto handle = [](std::uint64_t object) {
    const auto named = std::make_shared<rpc::reference>();
    named->object = object;
    return lockstep::detail::access::make<lockstep::remote::handle<tree>>(named);
  };
  const std::array<float, 4> lent{1, 2, 3, 4};
  return {
      sound_frame(0, record{true, "name", {{1, 2}, {3, 4}}, std::array<double, 200>{5}, {true, false}}),
      sound_frame(1, tree{1, {{2, {{3, {}}, {4, {}}}}, {5, {}}}}),
      sound_frame(2, tables{{"a", {{1, {"x", std::string(1100, 'y')}}, {2, {}}}}, {"b", {}}}),
      sound_frame(3, tensors{{tensor(2, dtype::f16, memory_kind::host), {}, tensor(90, dtype::f32, memory_kind::cuda)},
                             lockstep::host_view(lent.data(), lent.size()).with_shape({2, 1, 2})}),
      sound_frame(4, handles{handle(7), {}, handle(8)}),
      frame_of({rpc::frame_kind::failure}, rpc::call_failure{{}, lockstep::error_kind::data, "no luck"}.encode())};
}

}  // namespace message_fuzzing
