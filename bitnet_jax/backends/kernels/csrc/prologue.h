// What precedes a projection, a token at a time: the FFN's gate, an RMSNorm, and the scale of the int8 codes.
#pragma once

#include "experts.h"

constexpr float kMinScale = 1e-5f;

enum Gate { kNoGate, kSilu, kRelu2 };

struct Token {
  float inverse_rms;
  float peak;  // The largest magnitude after the norm.
  float top_code;

  float to_codes() const { return 1 / peak * top_code; }  // Rounds as quantize_activations does.
  float scale() const { return peak / top_code; }
};

// Reads the inputs x (or gate and up), and the norm's gain, which is empty where there is no norm.
struct Prologue {
  Gate gate;
  float eps, top_code;
  Matrix x, up;
  Row gain;

  explicit Prologue(Call& call)
      : gate(static_cast<Gate>(static_cast<int>(call.attribute("gate")))),
        eps(call.attribute("eps")),
        top_code(call.attribute("top_code")),
        x(call.input()),
        up(gate == kNoGate ? Matrix() : Matrix(call.input())),
        gain(Matrix(call.input()).first) {}

  Prologue of(const Expert& expert) const {
    Prologue own = *this;
    own.x = expert.rows_of(x), own.up = expert.rows_of(up);
    return own;
  }

  long tokens() const { return x.rows; }
  long width() const { return x.columns(); }

  // Writes the norm's input to `raw` and its output to `normed`, both padded with zeros to whole vectors.
  Token run(long token, float* raw, float* normed) const {
    const Row first = x[token], second = up[token], gains = gain;
    const Gate kind = gate;
    const long length = width();
    Floats squares{};
    FOR_VECTORS(at, length) {
      Floats value = first.get(at);
      first.prefetch_ahead(at);
      if (kind != kNoGate) value = activation(kind, value) * second.get(at), second.prefetch_ahead(at);
      store(raw + at, value);
      squares += value * value;
    }
    const float inverse_rms = gains.length ? 1 / std::sqrt(sum_of(squares) / length + eps) : 1;
    Ints peak = (Ints)splat(kMinScale);
    FOR_VECTORS(at, length) {
      Floats value = load<Floats>(raw + at);
      if (gains.length) value = value * inverse_rms * gains.get(at);
      store(normed + at, value);
      peak = maximum(peak, magnitude_bits(value));
    }
    return {inverse_rms, peak_of(peak), top_code};
  }

  // From the gradient of the norm's output, writes those of the inputs and adds to that of the gain.
  void run_backward(long token, Token stats, const float* raw, float* gradient, float* d_gain, Row d_x,
                    Row d_up) const {
    const Row first = x[token], second = up[token], gains = gain;
    const Gate kind = gate;
    const long length = width();
    Floats alignment{};
    FOR_VECTORS(at, gains.length) {
      const Floats incoming = load<Floats>(gradient + at), value = load<Floats>(raw + at);
      store(d_gain + at, load<Floats>(d_gain + at) + incoming * value * stats.inverse_rms);
      const Floats scaled = incoming * gains.get(at);
      store(gradient + at, scaled);
      alignment += scaled * value;
    }
    const float along = sum_of(alignment) / length * stats.inverse_rms * stats.inverse_rms;
    FOR_VECTORS(at, length) {
      const Floats d_raw = (load<Floats>(gradient + at) - load<Floats>(raw + at) * along) * stats.inverse_rms;
      d_x.prefetch_ahead(at);
      if (kind == kNoGate) {
        d_x.set(at, d_raw);
        continue;
      }
      const Floats value = first.get(at);
      d_x.set(at, d_raw * second.get(at) * slope(kind, value));
      d_up.prefetch_ahead(at);
      d_up.set(at, d_raw * activation(kind, value));
    }
  }

 private:
  static INLINE Floats sigmoid(Floats value) { return 1 / (1 + exponential(-value)); }
  static INLINE Floats relu(Floats value) { return value < 0 ? Floats{} : value; }
  static INLINE Floats activation(Gate kind, Floats value) {
    return kind == kSilu ? value * sigmoid(value) : relu(value) * relu(value);
  }
  static INLINE Floats slope(Gate kind, Floats value) {
    return kind == kSilu ? sigmoid(value) * (1 + value * (1 - sigmoid(value))) : 2 * relu(value);
  }
};
