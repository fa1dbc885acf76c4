// The C ABI as a careless or unlucky program meets it.
//
//     abi FOLDER_OF_TINY_MODELS

#define _POSIX_C_SOURCE 200809L
#include <outcore.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #condition, outcore_message()), exit(1)))
#define OK(call) CHECK((call) == OUTCORE_OK)
#define REFUSED(call, status, words) CHECK((call) == OUTCORE_##status && strstr(outcore_message(), words))
#define NULL_REFUSED(call) REFUSED(call, INVALID_ARGUMENT, "is null")

static const uint32_t IDS[40] = {5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25};
static const outcore_options OPTIONS = {.size = sizeof OPTIONS, .device = "cpu", .parallel = 3, .ctx_size = 512};
static const outcore_request ASK = {
    .size = sizeof ASK, .tokens = IDS, .token_count = 21, .max_tokens = 6, .flags = OUTCORE_REQUEST_IGNORE_EOS};

static outcore_engine *load(const char *file, outcore_options options) {
    outcore_model *model;
    outcore_engine *engine;
    OK(outcore_model_open(file, &model));
    OK(outcore_load(model, &options, NULL, NULL, &engine));
    outcore_model_free(model);
    return engine;
}

static outcore_sequence start(outcore_engine *engine, outcore_request request) {
    outcore_sequence id;
    OK(outcore_sequence_new(engine, 0, 0, &id));
    OK(outcore_submit(engine, id, &request));
    return id;
}

static bool runs(outcore_engine *engine, outcore_sequence id) {
    outcore_answer answer = {.size = sizeof answer};
    OK(outcore_answer_so_far(engine, id, &answer));
    return answer.stop == OUTCORE_RUNNING;
}

static outcore_answer finish(outcore_engine *engine, outcore_sequence id) {
    outcore_step_state state;
    while (runs(engine, id)) OK(outcore_step(engine, 0, &state));
    outcore_answer answer = {.size = sizeof answer};
    OK(outcore_finish(engine, id, &answer));
    CHECK(strlen(answer.logits_digest) >= 16);
    return answer;
}

static bool same(outcore_answer a, outcore_answer b) { return strcmp(a.logits_digest, b.logits_digest) == 0; }

static outcore_statistics statistics(outcore_engine *engine) {
    outcore_statistics statistics = {.size = sizeof statistics};
    OK(outcore_engine_statistics(engine, &statistics));
    return statistics;
}

static void null_handles(void) {
    outcore_model *model;
    outcore_engine *engine = load("llama.gguf", OPTIONS), *other;
    outcore_schema *schema;
    outcore_decoder *decoder;
    outcore_plan_info plan = {.size = sizeof plan};
    outcore_model_info info = {.size = sizeof info};
    outcore_answer answer = {.size = sizeof answer};
    outcore_statistics counts = {.size = sizeof counts};
    outcore_step_state state;
    uint64_t id;
    size_t count;
    NULL_REFUSED(outcore_model_open(NULL, &model));
    NULL_REFUSED(outcore_model_open("llama.gguf", NULL));
    NULL_REFUSED(outcore_model_describe(NULL, &info));
    NULL_REFUSED(outcore_tokenize(NULL, "a", 1, false, NULL, 0, &count));
    NULL_REFUSED(outcore_tokenize_chat(NULL, NULL, 0, NULL, 0, &count));
    NULL_REFUSED(outcore_decoder_new(NULL, &decoder));
    NULL_REFUSED(outcore_decode(NULL, IDS, 1, true, NULL, 0, &count));
    NULL_REFUSED(outcore_schema_new(NULL, "{}", &schema));
    NULL_REFUSED(outcore_plan(NULL, NULL, &plan));
    NULL_REFUSED(outcore_load(NULL, NULL, NULL, NULL, &other));
    NULL_REFUSED(outcore_notice(NULL, NULL, 0, &count));
    NULL_REFUSED(outcore_engine_statistics(NULL, &counts));
    NULL_REFUSED(outcore_sleep(NULL));
    NULL_REFUSED(outcore_wake(NULL, 0));
    NULL_REFUSED(outcore_prefix_new(NULL, 0, 0, IDS, 1, &id));
    NULL_REFUSED(outcore_prefix_freeze(NULL, 1, &id));
    NULL_REFUSED(outcore_prefix_release(NULL, 1));
    NULL_REFUSED(outcore_sequence_new(NULL, 0, 0, &id));
    NULL_REFUSED(outcore_sequence_fork(NULL, 1, &id));
    NULL_REFUSED(outcore_sequence_reset(NULL, 1, 0));
    NULL_REFUSED(outcore_sequence_set_adapter(NULL, 1, 0));
    NULL_REFUSED(outcore_sequence_truncate(NULL, 1, 0));
    NULL_REFUSED(outcore_sequence_tokens(NULL, 1, NULL, 0, &count));
    NULL_REFUSED(outcore_sequence_release(NULL, 1));
    NULL_REFUSED(outcore_save(NULL, 1, NULL, 0, &count));
    NULL_REFUSED(outcore_restore(NULL, NULL, 0, &id));
    NULL_REFUSED(outcore_submit(NULL, 1, &ASK));
    NULL_REFUSED(outcore_step(NULL, 0, &state));
    NULL_REFUSED(outcore_step_submit(NULL, 0));
    NULL_REFUSED(outcore_step_poll(NULL, &state));
    NULL_REFUSED(outcore_answer_so_far(NULL, 1, &answer));
    NULL_REFUSED(outcore_text(NULL, 1, 0, NULL, 0, &count));
    NULL_REFUSED(outcore_logits(NULL, 1, NULL, 0, &count));
    NULL_REFUSED(outcore_finish(NULL, 1, NULL));

    NULL_REFUSED(outcore_sequence_new(engine, 0, 0, NULL));
    NULL_REFUSED(outcore_prefix_new(engine, 0, 0, NULL, 3, &id));
    NULL_REFUSED(outcore_engine_statistics(engine, NULL));
    NULL_REFUSED(outcore_step(engine, 0, NULL));
    NULL_REFUSED(outcore_notice(engine, NULL, 9, &count));
    REFUSED(outcore_sequence_release(engine, 77), INVALID_ARGUMENT, "released");
    REFUSED(outcore_model_open("absent.gguf", &model), FAILED, "absent.gguf");
    CHECK(statistics(engine).free_pages == statistics(engine).total_pages);
    outcore_model_free(NULL);
    outcore_schema_free(NULL);
    OK(outcore_decoder_free(NULL));
    OK(outcore_engine_free(NULL));
    OK(outcore_engine_free(engine));
}

static bool cancel(void *calls, uint64_t done, uint64_t total) { return done <= total && ++*(int *)calls < 2; }

static void options_of_other_releases_and_budgets(void) {
    outcore_model *model;
    outcore_engine *engine = NULL;
    OK(outcore_model_open("llama.gguf", &model));
    struct {
        outcore_options known;
        uint64_t later;
    } next = {OPTIONS, 0};
    next.known.size = sizeof next;
    outcore_plan_info plan = {.size = sizeof plan}, earlier = {.size = offsetof(outcore_plan_info, ctx_size), .ctx_size = 1};
    OK(outcore_plan(model, &next.known, &plan));
    CHECK(plan.ctx_size == 512 && plan.minimum_bytes.ram > 0 && plan.minimum_bytes.ram <= plan.bytes.ram);
    next.later = 1;
    REFUSED(outcore_plan(model, &next.known, &plan), INVALID_ARGUMENT, "later release");
    next.known.size = offsetof(outcore_options, ctx_size);
    OK(outcore_plan(model, &next.known, &earlier));
    CHECK(earlier.bytes.ram > 0 && earlier.ctx_size == 1);
    next.known.size = 0;
    REFUSED(outcore_plan(model, &next.known, &plan), INVALID_ARGUMENT, "sizeof");

    outcore_options options = OPTIONS;
    options.ram = plan.minimum_bytes.ram - 1;
    REFUSED(outcore_load(model, &options, NULL, NULL, &engine), BUDGET_EXCEEDED, "at least");
    options = OPTIONS;
    options.numerics = "rough";
    REFUSED(outcore_load(model, &options, NULL, NULL, &engine), INVALID_ARGUMENT, "exact, portable or fast");
    int calls = 0;
    REFUSED(outcore_load(model, &OPTIONS, cancel, &calls, &engine), CANCELLED, "interrupted");
    CHECK(engine == NULL && calls == 2);
    outcore_model_free(model);
}

static void short_buffers(void) {
    outcore_model *model;
    outcore_decoder *decoder;
    OK(outcore_model_open("llama.gguf", &model));
    OK(outcore_decoder_new(model, &decoder));
    const char *text = "caf\xc3\xa9 \xe2\x9b\xb5";
    size_t count, length, done = 0;
    REFUSED(outcore_tokenize(model, text, strlen(text), false, NULL, 0, &count), BUFFER_TOO_SHORT, "needs room");
    uint32_t *ids = calloc(count, sizeof *ids);
    REFUSED(outcore_tokenize(model, text, strlen(text), false, ids, count - 1, &count), BUFFER_TOO_SHORT, "needs room");
    CHECK(ids[0] == 0);
    OK(outcore_tokenize(model, text, strlen(text), false, ids, count, &count));
    REFUSED(outcore_tokenize(model, text, 4, false, ids, count, &length), INVALID_ARGUMENT, "UTF-8");
    outcore_schema *schema;
    REFUSED(outcore_schema_new(model, "{", &schema), INVALID_ARGUMENT, "not JSON");
    REFUSED(outcore_schema_new(model, "{\"type\": \"boat\"}", &schema), INVALID_ARGUMENT, "boat");
    outcore_model_free(model);

    // A refusal leaves the decoder with the start of its character.
    char out[16] = {0};
    for (size_t i = 0; i < count; i++) {
        outcore_status status = outcore_decode(decoder, ids + i, 1, i + 1 == count, NULL, 0, &length);
        if (status != OUTCORE_OK) OK(outcore_decode(decoder, ids + i, 1, i + 1 == count, out + done, length, &length));
        done += length;
    }
    CHECK(strcmp(out, text) == 0);
    free(ids);
    OK(outcore_decoder_free(decoder));
}

static void pools_budgets_and_blobs(void) {
    outcore_options options = OPTIONS;
    options.pages = 7;
    outcore_engine *engine = load("llama.gguf", options), *other = load("qwen3.gguf", OPTIONS);
    outcore_prefix prefix;
    outcore_sequence id, fork = 0;
    OK(outcore_prefix_new(engine, 0, 0, IDS, 20, &prefix));
    OK(outcore_sequence_new(engine, prefix, 30, &id));
    outcore_statistics before = statistics(engine);
    REFUSED(outcore_sequence_fork(engine, id, &fork), POOL_EXHAUSTED, "pages");
    outcore_request request = ASK;
    request.max_tokens = 10;
    REFUSED(outcore_submit(engine, id, &request), BUDGET_EXCEEDED, "budget is 30");
    REFUSED(outcore_sequence_truncate(engine, id, 19), INVALID_ARGUMENT, "20");
    CHECK(fork == 0 && statistics(engine).free_pages == before.free_pages);

    OK(outcore_submit(engine, id, &ASK));
    outcore_answer first = finish(engine, id);
    size_t length;
    REFUSED(outcore_save(engine, id, NULL, 0, &length), BUFFER_TOO_SHORT, "needs room");
    uint8_t *blob = malloc(length), *cut = malloc(length / 2);
    REFUSED(outcore_save(engine, id, cut, length / 2, &length), BUFFER_TOO_SHORT, "needs room");
    OK(outcore_save(engine, id, blob, length, &length));
    OK(outcore_sequence_release(engine, id));
    before = statistics(engine);
    REFUSED(outcore_restore(other, blob, length, &id), BLOB_MISMATCHED, "another model");
    REFUSED(outcore_restore(engine, blob, length / 2, &id), BLOB_CORRUPT, "cut short");
    blob[length - 99] ^= 1;
    REFUSED(outcore_restore(engine, blob, length, &id), BLOB_CORRUPT, "damaged");
    blob[length - 99] ^= 1;
    CHECK(statistics(engine).free_pages == before.free_pages);
    OK(outcore_restore(engine, blob, length, &id));

    // Going back by either way, and a sleep, give the first answer again.
    OK(outcore_sequence_truncate(engine, id, 20));
    OK(outcore_submit(engine, id, &ASK));
    CHECK(same(finish(engine, id), first));
    OK(outcore_sequence_reset(engine, id, prefix));
    OK(outcore_prefix_release(engine, prefix));
    OK(outcore_sleep(engine));
    CHECK(statistics(engine).asleep && statistics(engine).bytes.ram < before.bytes.ram);
    OK(outcore_wake(engine, 0));
    OK(outcore_submit(engine, id, &ASK));
    CHECK(same(finish(engine, id), first));
    free(blob);
    free(cut);
    OK(outcore_engine_free(engine));
    OK(outcore_engine_free(other));
}

static void logits_and_adapters(void) {
    const char *adapters[] = {"llama-lora-a.gguf"};
    outcore_options options = OPTIONS;
    options.lora = adapters;
    options.lora_count = 1;
    outcore_engine *engine = load("llama.gguf", options);
    outcore_request request = ASK;
    request.flags = OUTCORE_REQUEST_PROMPT_ONLY | OUTCORE_REQUEST_KEEP_LOGITS;
    outcore_sequence peek = start(engine, request), id = start(engine, ASK);
    outcore_answer plain = finish(engine, id);
    float logits[1024];
    uint32_t ids[40];
    size_t count, best = 0;
    OK(outcore_logits(engine, peek, logits, 1024, &count));
    for (size_t i = 0; i < count; i++) best = logits[i] > logits[best] ? i : best;
    OK(outcore_sequence_tokens(engine, id, ids, 40, &count));
    CHECK(count == 27 && ids[21] == best);

    REFUSED(outcore_sequence_set_adapter(engine, id, 2), INVALID_ARGUMENT, "no adapter");
    OK(outcore_sequence_set_adapter(engine, id, 1));
    OK(outcore_submit(engine, id, &ASK));
    CHECK(!same(finish(engine, id), plain));
    OK(outcore_engine_free(engine));
}

static void a_schema_of_another_model(void) {
    outcore_model *model;
    outcore_schema *schema;
    OK(outcore_model_open("gemma3.gguf", &model));
    OK(outcore_schema_new(model, "{\"const\": \"good bye\"}", &schema));
    outcore_model_free(model);
    outcore_engine *engine = load("llama.gguf", OPTIONS);
    outcore_request request = {.size = sizeof request, .tokens = IDS, .token_count = 9, .schema = schema};
    outcore_sequence id = start(engine, request);
    outcore_schema_free(schema);
    outcore_step_state state;
    while (runs(engine, id)) OK(outcore_step(engine, 0, &state));
    char text[16] = {0};
    size_t length;
    OK(outcore_text(engine, id, 1, text, sizeof text, &length));
    CHECK(strcmp(text, "good bye\"") == 0);
    REFUSED(outcore_text(engine, id, 11, text, sizeof text, &length), INVALID_ARGUMENT, "10 bytes");
    OK(outcore_engine_free(engine));
}

static void slices(void) {
    outcore_engine *whole = load("qwen35.gguf", OPTIONS), *engine = load("qwen35.gguf", OPTIONS);
    outcore_answer expected = finish(whole, start(whole, ASK));
    outcore_sequence id = start(engine, ASK), other;
    outcore_step_state state;
    // The model has four layers, and what comes before them counts as one.
    for (int layer = 0; layer < 4; layer++) {
        OK(outcore_step(engine, 1, &state));
        CHECK(state == OUTCORE_STEP_PAUSED);
    }
    REFUSED(outcore_sequence_new(engine, 0, 0, &other), BUSY, "step");
    OK(outcore_step(engine, 1, &state));
    CHECK(state == OUTCORE_STEP_DONE);
    for (size_t layers = 0; state != OUTCORE_STEP_DONE || runs(engine, id); layers = (layers + 1) % 3) {
        OK(outcore_step_submit(engine, layers));
        do OK(outcore_step_poll(engine, &state));
        while (state == OUTCORE_STEP_WORKING);
    }
    CHECK(same(finish(engine, id), expected));
    start(engine, ASK);
    OK(outcore_step(engine, 1, &state));
    OK(outcore_engine_free(engine));
    OK(outcore_engine_free(whole));
}

static atomic_int refusals;

// Each thread has an answer of its own, and takes everyone's steps when it gets the engine.
#define PATIENTLY(call) \
    for (outcore_status status; (status = (call)) != OUTCORE_OK; refusals++) CHECK(status == OUTCORE_BUSY)

static void *race(void *engine) {
    outcore_answer *answer = calloc(1, sizeof *answer);
    answer->size = sizeof *answer;
    for (int round = 0; round < 3 || refusals == 0; round++) {
        outcore_sequence id;
        outcore_step_state state;
        PATIENTLY(outcore_sequence_new(engine, 0, 0, &id));
        PATIENTLY(outcore_submit(engine, id, &ASK));
        do {
            PATIENTLY(outcore_step(engine, 0, &state));
            PATIENTLY(outcore_answer_so_far(engine, id, answer));
        } while (answer->stop == OUTCORE_RUNNING);
        PATIENTLY(outcore_finish(engine, id, answer));
        PATIENTLY(outcore_sequence_release(engine, id));
    }
    return answer;
}

static void raced_handles(void) {
    outcore_options options = OPTIONS;
    options.threads = 1;
    outcore_engine *engine = load("llama.gguf", options);
    outcore_sequence id = start(engine, ASK);
    outcore_answer expected = finish(engine, id), *found;
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) CHECK(pthread_create(&threads[i], NULL, race, engine) == 0);
    for (int i = 0; i < 2; i++) {
        CHECK(pthread_join(threads[i], (void **)&found) == 0 && same(*found, expected));
        free(found);
    }
    OK(outcore_engine_free(engine));
}

static void a_lost_device(void) {
    outcore_options options = OPTIONS;
    options.lose_device_at = 2;
    outcore_engine *engine = load("llama.gguf", options);
    outcore_sequence id = start(engine, ASK);
    outcore_step_state state;
    OK(outcore_step(engine, 0, &state));
    REFUSED(outcore_step(engine, 0, &state), DEVICE_LOST, "stopped answering");
    OK(outcore_step_submit(engine, 0));
    outcore_status status;
    while ((status = outcore_step_poll(engine, &state)) == OUTCORE_OK) CHECK(state == OUTCORE_STEP_WORKING);
    CHECK(status == OUTCORE_DEVICE_LOST);

    // The tokens so far are still there, to go on from in another engine.
    uint32_t ids[40];
    outcore_request request = ASK;
    request.tokens = ids;
    OK(outcore_sequence_tokens(engine, id, ids, 40, &request.token_count));
    OK(outcore_engine_free(engine));
    engine = load("llama.gguf", OPTIONS);
    CHECK(request.token_count == 22 && finish(engine, start(engine, request)).tokens == 6);
    OK(outcore_engine_free(engine));
}

int main(int argc, char **argv) {
    CHECK(argc == 2 && chdir(argv[1]) == 0 && strchr(outcore_version(), '.'));
    null_handles();
    options_of_other_releases_and_budgets();
    short_buffers();
    pools_budgets_and_blobs();
    logits_and_adapters();
    a_schema_of_another_model();
    slices();
    raced_handles();
    a_lost_device();
    puts("the C ABI's tests passed");
    return 0;
}
