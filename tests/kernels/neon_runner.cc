// Runs one kernel on arrays from standard input and writes its outputs, so that a build for another CPU can be tested
// under emulation without Python. All numbers are int64 but the attributes' values.
#include <cstdio>
#include <map>

#include "library.cc"

int64_t number() {
  int64_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(2);
  return value;
}

char* bytes(int64_t count) {
  char* data = static_cast<char*>(calloc(count + 1, 1));
  if (fread(data, 1, count, stdin) != static_cast<size_t>(count)) exit(2);
  return data;
}

xla_abi::Buffers buffers(std::vector<int64_t>& sizes) {
  xla_abi::Buffers all{};
  all.count = number(), all.items = new xla_abi::Buffer*[all.count];
  for (int64_t index = 0; index < all.count; ++index) {
    xla_abi::Buffer* buffer = all.items[index] = new xla_abi::Buffer{};
    buffer->dtype = number(), buffer->rank = number();
    buffer->dims = reinterpret_cast<int64_t*>(bytes(8 * buffer->rank));
    sizes.push_back(number());
    buffer->data = bytes(sizes.back());
  }
  return all;
}

int main(int, char** arguments) {
  const std::map<std::string, void* (*)(xla_abi::Frame*)> kernels = {
      {"projection", bitnet_projection},
      {"projection_backward", bitnet_projection_backward},
      {"attention", bitnet_attention},
      {"attention_backward", bitnet_attention_backward},
      {"head_losses", bitnet_head_losses},
      {"ternarize", bitnet_ternarize},
      {"sum_of_squares", bitnet_sum_of_squares},
      {"adamw", bitnet_adamw},
      {"muon", bitnet_muon},
      {"choose_tokens", bitnet_choose_tokens},
      {"orthogonalize", bitnet_orthogonalize},
      {"packed_projection", bitnet_packed_projection},
      {"packed_projection_backward", bitnet_packed_projection_backward},
      {"dense_matmul", bitnet_dense_matmul},
      {"cached_attention", bitnet_cached_attention},
  };
  std::vector<int64_t> input_sizes, output_sizes;
  xla_abi::Frame frame{};
  frame.inputs = buffers(input_sizes), frame.outputs = buffers(output_sizes);
  for (int64_t pairs = number(); pairs > 0; --pairs) {
    void* shared = frame.inputs.items[number()]->data;
    frame.outputs.items[number()]->data = shared;
  }
  xla_abi::Attributes& attributes = frame.attributes;
  attributes.count = number();
  attributes.names = new xla_abi::Name*[attributes.count], attributes.values = new xla_abi::Scalar*[attributes.count];
  for (int64_t index = 0; index < attributes.count; ++index) {
    const size_t length = number();
    attributes.names[index] = new xla_abi::Name{bytes(length), length};
    attributes.values[index] = new xla_abi::Scalar{0, bytes(8)};
  }
  bitnet_set_threads(2);
  kernels.at(arguments[1])(&frame);
  for (size_t index = 0; index < output_sizes.size(); ++index) {
    fwrite(frame.outputs.items[index]->data, 1, output_sizes[index], stdout);
  }
}
