// The part of XLA's FFI calling convention that the kernels use.
//
// The layouts are those of API version 0.1, which every supported JAX accepts. Stating them here lets the package
// build without jaxlib, and lets one build serve every JAX.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

namespace xla_abi {

struct Extension {
  size_t size;
  int type;
  Extension* next;
};
struct Header {
  size_t size;
  Extension* extension;
};
struct Version {
  Header header;
  int major_number, minor_number;
};
struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};
struct MetadataRequest {
  Extension base;
  Metadata* metadata;
};
struct ErrorRequest {
  Header header;
  const char* message;
  int code;
};
struct Api {
  Header header;
  Version version;
  const void* internal;
  void* (*make_error)(ErrorRequest*);
};

struct Buffer {
  Header header;
  int dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};
struct Buffers {
  Header header;
  int64_t count;
  int* kinds;
  Buffer** items;
};
struct Name {
  const char* text;
  size_t length;
};
struct Scalar {
  int dtype;
  void* value;
};
struct Attributes {
  Header header;
  int64_t count;
  int* kinds;
  Name** names;
  Scalar** values;
};
struct Frame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers inputs, outputs;
  Attributes attributes;
};

constexpr int kMetadataRequest = 1, kInvalidArgument = 3, kResourceExhausted = 8;

}  // namespace xla_abi

enum DType { kInt8 = 2, kInt32 = 4, kUint32 = 8, kFloat16 = 10, kFloat32 = 11, kBfloat16 = 16 };

constexpr long element_bytes(int dtype) { return dtype == kInt8 ? 1 : dtype == kBfloat16 || dtype == kFloat16 ? 2 : 4; }

// A dense row-major array. The kernels trust the shapes that their Python wrappers give.
struct Array {
  void* data = nullptr;
  int dtype = 0;
  long rank = 0;
  const int64_t* dims = nullptr;

  long dim(long axis) const { return dims[axis < 0 ? rank + axis : axis]; }
  long size() const {
    long product = 1;
    for (long axis = 0; axis < rank; ++axis) product *= dims[axis];
    return product;
  }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// XLA maps a step's temporary memory afresh each time, and touching it 4 KiB at a time takes a tenth of the step.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = start / kPage * kPage;
  if (bytes < kPage / 2) return;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first + kPage - 1) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

// One call of a kernel. Inputs and outputs are taken in order.
class Call {
 public:
  explicit Call(const xla_abi::Frame& frame) : frame_(frame) {}

  Array input() { return take(frame_.inputs, inputs_taken_); }
  Array output() {
    const Array array = take(frame_.outputs, outputs_taken_);
    ask_for_huge_pages(array.data, array.size() * element_bytes(array.dtype));
    return array;
  }
  bool has_output() const { return outputs_taken_ < frame_.outputs.count; }

  // Every attribute is passed as a float64.
  double attribute(const std::string& name) const {
    const xla_abi::Attributes& all = frame_.attributes;
    for (long index = 0; index < all.count; ++index) {
      if (name == std::string(all.names[index]->text, all.names[index]->length)) {
        return *static_cast<double*>(all.values[index]->value);
      }
    }
    throw std::invalid_argument("a kernel lacks its attribute " + name);
  }

 private:
  static Array take(const xla_abi::Buffers& buffers, long& taken) {
    if (taken == buffers.count) throw std::invalid_argument("a kernel was given too few arrays");
    const xla_abi::Buffer& buffer = *buffers.items[taken++];
    return {buffer.data, buffer.dtype, static_cast<long>(buffer.rank), buffer.dims};
  }

  const xla_abi::Frame& frame_;
  long inputs_taken_ = 0, outputs_taken_ = 0;
};

// Answers XLA's version query, or runs `kernel`. Returns XLA's error object, or null.
template <class Kernel>
void* handle(xla_abi::Frame* frame, Kernel kernel) {
  xla_abi::Extension* extension = frame->header.extension;
  if (extension && extension->type == xla_abi::kMetadataRequest) {
    xla_abi::Metadata* metadata = reinterpret_cast<xla_abi::MetadataRequest*>(extension)->metadata;
    metadata->version = {{sizeof(xla_abi::Version), nullptr}, 0, 1};
    metadata->traits = 0;
    return nullptr;
  }
  auto error = [&](const char* message, int code) {
    xla_abi::ErrorRequest request{{offsetof(xla_abi::ErrorRequest, code) + sizeof(int), nullptr}, message, code};
    return frame->api->make_error(&request);
  };
  try {
    Call call(*frame);
    kernel(call);
    return nullptr;
  } catch (const std::bad_alloc&) {
    return error("out of memory in a native kernel", xla_abi::kResourceExhausted);
  } catch (const std::exception& failure) {
    return error(failure.what(), xla_abi::kInvalidArgument);
  }
}
