// outcore: language models larger than GPU memory. Made by cbindgen from crates/capi.
//
// - A call returns a status, and for any but OUTCORE_OK, outcore_message says why. A refused call changes nothing.
// - Where a struct starts with `size`, set that to sizeof, and the rest to zero for the defaults. Others never grow.
// - Text is UTF-8. What the library writes comes with its length, and has no terminator.
// - A call that fills a buffer always gives the count that it needs, so a capacity of 0 asks for that.
// - Models and schemas may be used by many threads at once. An engine or a decoder serves one, and gives the others
//   OUTCORE_BUSY. Handles may be freed in any order, once no call can start on them.
// - Sequences and prefixes are numbers within their engine, and 0 is none. Adapters count from 1.

#ifndef OUTCORE_H
#define OUTCORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The tokens replace the sequence's. What they share with those is not computed again.
#define OUTCORE_REQUEST_WHOLE 1

// It computes the prompt, and draws no token.
#define OUTCORE_REQUEST_PROMPT_ONLY 2

// For outcore_logits.
#define OUTCORE_REQUEST_KEEP_LOGITS 4

#define OUTCORE_REQUEST_IGNORE_EOS 8

typedef enum outcore_status {
  OUTCORE_OK = 0,
  OUTCORE_INVALID_ARGUMENT = 1,
  // Another thread is using the handle, or a step is under way.
  OUTCORE_BUSY = 2,
  // The pool lacks pages, or all sequences are in use.
  OUTCORE_POOL_EXHAUSTED = 3,
  // A model does not fit in the budgets for memory, or a request in its sequence's budget or the context.
  OUTCORE_BUDGET_EXCEEDED = 4,
  // A saved state is from another model, another adapter or a later release.
  OUTCORE_BLOB_MISMATCHED = 5,
  OUTCORE_BLOB_CORRUPT = 6,
  // The system refused memory that the budgets allow.
  OUTCORE_OUT_OF_MEMORY = 7,
  // Only freeing the engine and loading another helps.
  OUTCORE_DEVICE_LOST = 8,
  OUTCORE_BUFFER_TOO_SHORT = 9,
  // A progress function returned false.
  OUTCORE_CANCELLED = 10,
  // A file or a device cannot be used.
  OUTCORE_FAILED = 11,
  // A fault in outcore. The handle is of no more use, and can be freed.
  OUTCORE_INTERNAL = 12,
} outcore_status;

typedef enum outcore_step_state {
  // No step is under way, so that all other calls work.
  OUTCORE_STEP_DONE = 0,
  // It waits for more layers.
  OUTCORE_STEP_PAUSED = 1,
  OUTCORE_STEP_WORKING = 2,
} outcore_step_state;

typedef enum outcore_stop {
  OUTCORE_RUNNING = 0,
  // The model gave an end token.
  OUTCORE_STOP_END = 1,
  // It reached `max_tokens`.
  OUTCORE_STOP_LENGTH = 2,
  // It reached the end of the context, of its sequence's budget, or of the pool's room.
  OUTCORE_STOP_FULL = 3,
  // It was finished while it ran; or it has failed, and outcore_finish says why.
  OUTCORE_STOP_EARLY = 4,
} outcore_stop;

// Turns tokens into whole characters, one token at a time.
typedef struct outcore_decoder outcore_decoder;

// A loaded model.
typedef struct outcore_engine outcore_engine;

// An open model, whose weights have not been read.
typedef struct outcore_model outcore_model;

// A JSON schema, compiled for one model's tokens.
typedef struct outcore_schema outcore_schema;

// Each field but the last two means what the flag of that name means to the command.
typedef struct outcore_options {
  size_t size;
  // "auto", "cpu", "vulkan:N", or several such cards with commas between them. `vram` is for each.
  const char *device;
  // "exact", "portable" or "fast".
  const char *numerics;
  // Budgets, in bytes. `ram` is the peak of what outcore takes, and the rest of the process is not counted.
  uint64_t vram;
  uint64_t headroom;
  uint64_t ram;
  uint64_t disk;
  // Without one, nothing is written to disk.
  const char *cache_dir;
  // "f16", "q8_0" or "q4_0".
  const char *cache_type_k;
  const char *cache_type_v;
  size_t ctx_size;
  // The most tokens in a step, which bounds the time of a layer.
  size_t ubatch_size;
  size_t threads;
  // How many sequences may exist at once. Default: 1.
  size_t parallel;
  // The paths of LoRA adapters.
  const char *const *lora;
  size_t lora_count;
  // "auto", "off", "ngram", "self" or "mtp".
  const char *draft;
  const char *model_draft;
  size_t draft_max;
  // Fixes the pool at so many pages of 16 positions. Default: enough for every sequence to be full.
  size_t pages;
  // To test a program's recovery: the step with this number, from 1, finds the device lost.
  uint64_t lose_device_at;
} outcore_options;

typedef struct outcore_bytes {
  uint64_t vram;
  uint64_t ram;
  uint64_t disk;
} outcore_bytes;

typedef struct outcore_plan_info {
  size_t size;
  // What is held once every sequence is full, and the smallest budgets that run.
  struct outcore_bytes bytes;
  struct outcore_bytes minimum_bytes;
  size_t ctx_size;
  // The pages that a sequence of a recurrent model, or one with windows, takes beside its history.
  size_t state_pages;
} outcore_plan_info;

// Is told the bytes that have been read, and their total. If it returns false, the load is cancelled.
typedef bool (*outcore_progress)(void *user, uint64_t done, uint64_t total);

typedef struct outcore_statistics {
  size_t size;
  // What is held now.
  struct outcore_bytes bytes;
  struct outcore_bytes budgets;
  size_t total_pages;
  // Neither held nor reserved. The cached ones are among them.
  size_t free_pages;
  size_t cached_pages;
  size_t shared_pages;
  // The steps since the load, and the tokens that they computed.
  uint64_t steps;
  uint64_t tokens;
  // The share of chosen experts that were in the fastest tier. It is 1 if they all are.
  double expert_hit_rate;
  bool asleep;
} outcore_statistics;

typedef uint64_t outcore_sequence;

// With all else zero, it takes the best token each time, up to an end token.
typedef struct outcore_request {
  size_t size;
  // They follow the sequence's own, unless OUTCORE_REQUEST_WHOLE is set.
  const uint32_t *tokens;
  size_t token_count;
  size_t max_tokens;
  // One that was made for another model is compiled again each time.
  const struct outcore_schema *schema;
  // As the flags of these names. Zero turns each off.
  uint64_t seed;
  size_t top_k;
  float temp;
  float top_p;
  float min_p;
  float repeat_penalty;
  float presence_penalty;
  float frequency_penalty;
  // Default: 64.
  size_t repeat_last_n;
  // Any of the OUTCORE_REQUEST flags.
  uint64_t flags;
} outcore_request;

typedef struct outcore_answer {
  size_t size;
  size_t tokens;
  size_t text_length;
  // The tokens of the prompt that were not computed again.
  size_t cached_tokens;
  size_t drafted;
  size_t accepted;
  // From outcore_finish: a hash of every logit that a token was chosen from, in hexadecimal with a terminator.
  char logits_digest[72];
  enum outcore_stop stop;
} outcore_answer;

// Tokens whose pages stay in the pool until it is released.
typedef uint64_t outcore_prefix;

typedef struct outcore_model_info {
  size_t size;
  // The longest sequence that it was made for.
  size_t context;
  // The length of a row of logits.
  size_t vocabulary;
} outcore_model_info;

typedef struct outcore_chat_message {
  // "system", "user" or "assistant".
  const char *role;
  const char *content;
} outcore_chat_message;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *outcore_version(void);

// Says what a load would take, without reading weights. `options` may be null.
enum outcore_status outcore_plan(const struct outcore_model *model,
                                 const struct outcore_options *options,
                                 struct outcore_plan_info *info);

// `options` and `progress` may be null. The latter is called on this thread, with `user`.
enum outcore_status outcore_load(const struct outcore_model *model,
                                 const struct outcore_options *options,
                                 outcore_progress progress,
                                 void *user,
                                 struct outcore_engine **engine);

// Frees its sequences and prefixes too. A step that is under way ends first.
enum outcore_status outcore_engine_free(struct outcore_engine *engine);

// Takes the oldest thing that a user should be told, such as that a budget was lowered. Its length is 0 if there is none.
enum outcore_status outcore_notice(const struct outcore_engine *engine,
                                   char *text,
                                   size_t capacity,
                                   size_t *length);

enum outcore_status outcore_engine_statistics(const struct outcore_engine *engine,
                                              struct outcore_statistics *statistics);

// Gives back the VRAM, or on the CPU the weights. Sequences are kept, and whatever computes next wakes the engine.
enum outcore_status outcore_sleep(const struct outcore_engine *engine);

// Wakes it now, with at most `vram` bytes unless that is 0.
enum outcore_status outcore_wake(const struct outcore_engine *engine, uint64_t vram);

// Starts a request, in place of any that the sequence has. It is admitted only if it has the room to finish.
enum outcore_status outcore_submit(const struct outcore_engine *engine,
                                   outcore_sequence sequence,
                                   const struct outcore_request *request);

// Runs at most so many `layers` of one step over all running requests, or for 0 the rest of it. Slicing changes no bit.
// A step that fails is over.
enum outcore_status outcore_step(const struct outcore_engine *engine, size_t layers, enum outcore_step_state *state);

// The same, but it returns at once, and the layers run on a thread of the library's.
enum outcore_status outcore_step_submit(const struct outcore_engine *engine, size_t layers);

// Never waits. If the step has ended, it returns that step's status.
enum outcore_status outcore_step_poll(const struct outcore_engine *engine, enum outcore_step_state *state);

// How far a sequence's request is.
enum outcore_status outcore_answer_so_far(const struct outcore_engine *engine,
                                          outcore_sequence sequence,
                                          struct outcore_answer *answer);

// The answer so far, after its first `skipped` bytes. It always ends with a whole character.
enum outcore_status outcore_text(const struct outcore_engine *engine,
                                 outcore_sequence sequence,
                                 size_t skipped,
                                 char *text,
                                 size_t capacity,
                                 size_t *length);

// The row that the last token was drawn from, or with OUTCORE_REQUEST_PROMPT_ONLY the one after the prompt.
enum outcore_status outcore_logits(const struct outcore_engine *engine,
                                   outcore_sequence sequence,
                                   float *logits,
                                   size_t capacity,
                                   size_t *count);

// Ends a request, and frees the room that it had reserved. The sequence keeps its tokens. `answer` may be null.
enum outcore_status outcore_finish(const struct outcore_engine *engine,
                                   outcore_sequence sequence,
                                   struct outcore_answer *answer);

// Computes `tokens` after a parent's, before it returns. Only one without a parent can choose its adapter.
// To compute a prefix in slices, submit its tokens with OUTCORE_REQUEST_PROMPT_ONLY, and use outcore_prefix_freeze.
enum outcore_status outcore_prefix_new(const struct outcore_engine *engine,
                                       outcore_prefix parent,
                                       size_t adapter,
                                       const uint32_t *tokens,
                                       size_t count,
                                       outcore_prefix *prefix);

// Makes a prefix of all a sequence's tokens. The sequence goes on as before.
enum outcore_status outcore_prefix_freeze(const struct outcore_engine *engine,
                                          outcore_sequence sequence,
                                          outcore_prefix *prefix);

// What was made from it keeps the pages that they share.
enum outcore_status outcore_prefix_release(const struct outcore_engine *engine, outcore_prefix prefix);

// With a `budget` of so many tokens after its prefix, it reserves their pages now, and then never lacks one.
enum outcore_status outcore_sequence_new(const struct outcore_engine *engine,
                                         outcore_prefix prefix,
                                         size_t budget,
                                         outcore_sequence *sequence);

// The new one has the same tokens and budget, and no request.
enum outcore_status outcore_sequence_fork(const struct outcore_engine *engine,
                                          outcore_sequence sequence,
                                          outcore_sequence *fork);

// Drops its tokens and its request. It adopts `prefix`, if that is not 0, and has the whole of its budget again.
enum outcore_status outcore_sequence_reset(const struct outcore_engine *engine,
                                           outcore_sequence sequence,
                                           outcore_prefix prefix);

// Empties it, and from then on it uses this adapter, or for 0 none.
enum outcore_status outcore_sequence_set_adapter(const struct outcore_engine *engine,
                                                 outcore_sequence sequence,
                                                 size_t adapter);

// Keeps its first `length` tokens, and drops its request.
enum outcore_status outcore_sequence_truncate(const struct outcore_engine *engine,
                                              outcore_sequence sequence,
                                              size_t length);

// All of them, from its prefix's to those of its answer so far.
enum outcore_status outcore_sequence_tokens(const struct outcore_engine *engine,
                                            outcore_sequence sequence,
                                            uint32_t *tokens,
                                            size_t capacity,
                                            size_t *count);

enum outcore_status outcore_sequence_release(const struct outcore_engine *engine, outcore_sequence sequence);

// Writes a sequence, with its budget and its request, or a prefix. A buffer that is too short may have been written to.
enum outcore_status outcore_save(const struct outcore_engine *engine,
                                 uint64_t sequence_or_prefix,
                                 uint8_t *bytes,
                                 size_t capacity,
                                 size_t *length);

// Makes a new sequence or prefix, whichever was saved. Checksums find damage and not forgery, so trust the source.
enum outcore_status outcore_restore(const struct outcore_engine *engine,
                                    const uint8_t *bytes,
                                    size_t length,
                                    uint64_t *sequence_or_prefix);

// Why this thread's last refused call was refused: the cause, and on a second line the way out. It ends with a zero,
// and lasts until the thread's next refusal.
const char *outcore_message(void);

// Opens a GGUF file, the first shard of one, or a folder of safetensors.
enum outcore_status outcore_model_open(const char *file, struct outcore_model **model);

void outcore_model_free(struct outcore_model *model);

enum outcore_status outcore_model_describe(const struct outcore_model *model, struct outcore_model_info *info);

// A text that is the `start` of a sequence gets the model's first token before it, if there is one. Control tokens that
// it spells count as such: for what a player typed, use outcore_tokenize_chat.
enum outcore_status outcore_tokenize(const struct outcore_model *model,
                                     const char *text,
                                     size_t length,
                                     bool start,
                                     uint32_t *tokens,
                                     size_t capacity,
                                     size_t *count);

// The whole prompt that asks for the next message of a chat, by the model's template. Messages stay text.
enum outcore_status outcore_tokenize_chat(const struct outcore_model *model,
                                          const struct outcore_chat_message *messages,
                                          size_t message_count,
                                          uint32_t *tokens,
                                          size_t capacity,
                                          size_t *count);

enum outcore_status outcore_decoder_new(const struct outcore_model *model, struct outcore_decoder **decoder);

// Gives the characters that these tokens complete. If they are the `last`, it gives the rest too, and starts anew.
enum outcore_status outcore_decode(const struct outcore_decoder *decoder,
                                   const uint32_t *tokens,
                                   size_t count,
                                   bool last,
                                   char *text,
                                   size_t capacity,
                                   size_t *length);

enum outcore_status outcore_decoder_free(struct outcore_decoder *decoder);

// A keyword that cannot be enforced is refused.
enum outcore_status outcore_schema_new(const struct outcore_model *model,
                                       const char *json,
                                       struct outcore_schema **schema);

void outcore_schema_free(struct outcore_schema *schema);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* OUTCORE_H */
