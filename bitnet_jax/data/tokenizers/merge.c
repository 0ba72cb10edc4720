// SentencePiece's BPE with byte fallback, for bulk text. It gives the same ids.
//
// A word is whatever lies between two bytes that are neighbours in no token. No merge crosses such a place, so a word's
// ids don't depend on what is around it and can be remembered.

#include <stdint.h>
#include <string.h>

enum { DOCUMENT_START = 0xFF, FORCED_CUT = 0xFE, STRIDE = 512 };
enum { LONGEST_WORD = 4096 };  // must equal Tokenizer.longest_segment
enum { KEY_BYTES = 16, SLOT_IDS = 11, SLOT_BITS = 19 };  // a slot is one cache line
#define NO_MERGE UINT64_MAX
#define SCATTER 0x9E3779B97F4A7C15u

// Id 0 is the unknown token, which is never produced. So 0 means "none" everywhere.
typedef struct { int32_t left, right, merged; } Merge;
typedef struct { uint64_t key[2]; int32_t count, ids[SLOT_IDS]; } Slot;

typedef struct {
  const uint8_t *breaks;         // [first byte][second byte]
  const int32_t *character_ids;  // by code point
  const int32_t *byte_ids;
  Merge *merges;                 // open addressing, never full
  int64_t merge_bits, eos_id;
} Vocabulary;

typedef struct {  // for one thread at a time, zeroed at first
  Slot slots[1 << SLOT_BITS];
  uint64_t tree[2 * LONGEST_WORD];
  int32_t ids[LONGEST_WORD], offsets[LONGEST_WORD + 1], next[LONGEST_WORD], previous[LONGEST_WORD + 1];
} Scratch;

int64_t scratch_bytes(void) { return sizeof(Scratch); }

static Merge *find_merge(const Vocabulary *v, int32_t left, int32_t right) {
  uint64_t at = ((uint64_t)left << 32 | (uint32_t)right) * SCATTER >> (64 - v->merge_bits);
  while (v->merges[at].merged && (v->merges[at].left != left || v->merges[at].right != right))
    at = (at + 1) & (((uint64_t)1 << v->merge_bits) - 1);
  return &v->merges[at];
}

void add_merges(const Vocabulary *v, const Merge *merges, int64_t count) {
  for (int64_t i = 0; i < count; i++) *find_merge(v, merges[i].left, merges[i].right) = merges[i];
}

// Merges rank by id, then by place, so the smallest value is the next to apply.
static uint64_t candidate(const Vocabulary *v, const Scratch *s, int at, int count) {
  int32_t merged = s->next[at] < count ? find_merge(v, s->ids[at], s->ids[s->next[at]])->merged : 0;
  return merged ? (uint64_t)merged << 32 | (uint32_t)at : NO_MERGE;
}

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void set_leaf(uint64_t *tree, int node, uint64_t value) {
  for (tree[node] = value; node > 1; node /= 2) tree[node / 2] = value = smaller(value, tree[node ^ 1]);
}

// Returns the end of the ids written, or NULL if the word is too long. A tournament tree keeps it O(n log n).
static int32_t *merge_word(const Vocabulary *v, Scratch *s, const uint8_t *word, int64_t size, int32_t *out) {
  int count = 0;
  for (int at = 0; at < size; count++) {
    if (count == LONGEST_WORD) return NULL;
    int width = word[at] < 0x80 ? 1 : word[at] < 0xE0 ? 2 : word[at] < 0xF0 ? 3 : 4;
    uint32_t point = width == 1 ? word[at] : word[at] & (0x7F >> width);
    for (int i = 1; i < width; i++) point = point << 6 | (word[at + i] & 0x3F);
    s->ids[count] = v->character_ids[point];
    s->next[count] = count + 1, s->previous[count] = count - 1;
    s->offsets[count + 1] = at += width;
  }
  uint64_t *tree = s->tree;
  for (int at = 0; at < count; at++) tree[count + at] = candidate(v, s, at, count);
  for (int node = count - 1; node > 0; node--) tree[node] = smaller(tree[2 * node], tree[2 * node + 1]);
  while (tree[1] != NO_MERGE) {
    int at = (int)(uint32_t)tree[1], gone = s->next[at], before = s->previous[at];
    s->ids[at] = (int32_t)(tree[1] >> 32);
    s->next[at] = s->next[gone], s->previous[s->next[at]] = at;
    set_leaf(tree, count + gone, NO_MERGE);
    set_leaf(tree, count + at, candidate(v, s, at, count));
    if (before >= 0) set_leaf(tree, count + before, candidate(v, s, before, count));
  }
  for (int at = 0; at < count; at = s->next[at]) {
    if (s->ids[at]) *out++ = s->ids[at];
    else for (int i = s->offsets[at]; i < s->offsets[at + 1]; i++) *out++ = v->byte_ids[word[i]];
  }
  return out;
}

// Filled with 0xFF, which no word has. NUL is a word by itself, so no key is all zeros like an empty slot's.
static inline Slot *find_slot(Scratch *s, const uint8_t *word, int64_t size, uint64_t key[2]) {
  static const uint64_t fillers[4] = {0, 0, UINT64_MAX, UINT64_MAX};
  uint64_t filler[2];
  memcpy(key, word, KEY_BYTES);
  memcpy(filler, (const uint8_t *)fillers + (size < KEY_BYTES ? KEY_BYTES - size : 0), KEY_BYTES);
  key[0] |= filler[0], key[1] |= filler[1];
  return &s->slots[(key[0] + key[1] * 31) * SCATTER >> (64 - SLOT_BITS)];
}

static inline int32_t *encode_word(const Vocabulary *v, Scratch *s, const uint8_t *word, int64_t size, int32_t *out) {
  if (*word == DOCUMENT_START) *out++ = (int32_t)v->eos_id;
  if (*word >= FORCED_CUT) return out;
  if (size > KEY_BYTES) return merge_word(v, s, word, size, out);
  uint64_t key[2];
  Slot *slot = find_slot(s, word, size, key);
  if (slot->key[0] == key[0] && slot->key[1] == key[1]) {
    memcpy(out, slot->ids, sizeof slot->ids);
    return out + slot->count;
  }
  int32_t *end = merge_word(v, s, word, size, out);
  if (end - out <= SLOT_IDS) {
    slot->key[0] = key[0], slot->key[1] = key[1], slot->count = (int32_t)(end - out);
    memcpy(slot->ids, out, sizeof slot->ids);
  }
  return end;
}

// `text` is valid UTF-8 and markers, then KEY_BYTES of FORCED_CUT. `ids` has room for `size` + SLOT_IDS.
// Returns how many ids it wrote, or -1 if a word has more than LONGEST_WORD characters.
int64_t encode(const Vocabulary *v, Scratch *s, const uint8_t *text, int64_t size, int32_t *ids) {
  int32_t *out = ids;
  int64_t edges[STRIDE + 2] = {0};
  for (int64_t start = 0; start < size; start += STRIDE) {
    // Three passes: the edges are found without a branch, and the slots are on their way before they are needed.
    int words = 0;
    for (int64_t at = start + 1; at <= start + STRIDE && at <= size; at++) {
      edges[words + 1] = at;
      words += v->breaks[text[at - 1] << 8 | text[at]];
    }
    uint64_t key[2];
    for (int i = 0; i < words; i++) __builtin_prefetch(find_slot(s, text + edges[i], edges[i + 1] - edges[i], key));
    for (int i = 0; i < words; i++)
      if (!(out = encode_word(v, s, text + edges[i], edges[i + 1] - edges[i], out))) return -1;
    edges[0] = edges[words];
  }
  return out - ids;
}
