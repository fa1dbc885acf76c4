// Many characters on one model: a world, personas within it, and sequences with budgets, all in a fixed pool.
//
//     cc cohort.c $(pkg-config --cflags --libs outcore) -o cohort
//     ./cohort MODEL [PERSONAS [CHARACTERS]]
//
// Each character answers under a schema, a few layers a frame. All are then saved, and restored in another engine, which
// must give the same next answers.

#include <outcore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 50, TOKENS = 1024, BUDGET = 256, REPLY = 48, LAYERS_A_FRAME = 8, PAGE = 16 };

static const char *WORLD =
    "The town of Saltmarsh lies where the river meets the sea. Its harbour silts up each winter, and the ferry has not "
    "run since the storm. People here are brief, and wary of strangers. Answer in JSON, with a mood and one short line.";
static const char *TRADES[] = {"ferryman", "baker", "net maker", "innkeeper", "smith",
                               "priest",   "miller", "customs officer", "midwife", "lamplighter"};
static const char *QUESTIONS[] = {"When does the ferry run?", "Where can I sleep?", "What did the storm do?",
                                  "Is there work here?", "Who keeps the harbour?"};
static const char *SCHEMA =
    "{\"type\": \"object\", \"required\": [\"mood\", \"line\"], \"additionalProperties\": false, \"properties\": {"
    "\"mood\": {\"enum\": [\"warm\", \"wary\", \"cross\"]}, \"line\": {\"type\": \"string\", \"maxLength\": 24}}}";

static void check(outcore_status status) {
    if (status == OUTCORE_OK) return;
    fprintf(stderr, "error %d: %s\n", (int)status, outcore_message());
    exit(1);
}

typedef struct {
    uint32_t ids[TOKENS];
    size_t count;
} Prompt;

// The chat in which a character of some trade is asked something.
static Prompt chat(const outcore_model *model, const char *trade, const char *question) {
    char system[512];
    snprintf(system, sizeof system, "%s You are the %s.", WORLD, trade);
    outcore_chat_message messages[] = {{"system", system}, {"user", question}};
    Prompt prompt;
    check(outcore_tokenize_chat(model, messages, 2, prompt.ids, TOKENS, &prompt.count));
    return prompt;
}

// What two chats share is what a prefix can hold.
static size_t shared(Prompt a, Prompt b) {
    size_t count = 0;
    while (count < a.count && count < b.count && a.ids[count] == b.ids[count]) count++;
    return count;
}

// Runs frames until every character has answered, and returns how many it took.
static int play(outcore_engine *engine, const outcore_sequence *characters, int count) {
    for (int frames = 1;; frames++) {
        outcore_step_state state;
        check(outcore_step(engine, LAYERS_A_FRAME, &state));
        int running = state != OUTCORE_STEP_DONE;
        for (int i = 0; i < count && !running; i++) {
            outcore_answer answer = {.size = sizeof answer};
            check(outcore_answer_so_far(engine, characters[i], &answer));
            running = answer.stop == OUTCORE_RUNNING;
        }
        if (!running) return frames;
    }
}

// Has each character go on after its own last line, and gives the digests of their logits.
static void go_on(outcore_engine *engine, const outcore_sequence *characters, int count, outcore_answer *answers) {
    outcore_request request = {.size = sizeof request, .max_tokens = 4};
    for (int i = 0; i < count; i++) check(outcore_submit(engine, characters[i], &request));
    play(engine, characters, count);
    for (int i = 0; i < count; i++) {
        answers[i].size = sizeof answers[i];
        check(outcore_finish(engine, characters[i], &answers[i]));
    }
}

int main(int argc, char **argv) {
    int personas = argc > 2 ? atoi(argv[2]) : 10, count = argc > 3 ? atoi(argv[3]) : MOST;
    if (argc < 2 || personas < 1 || personas > 10 || count < 1 || count > MOST) {
        fprintf(stderr, "usage: cohort MODEL [PERSONAS, up to 10 [CHARACTERS, up to 50]]\n");
        return 2;
    }
    outcore_model *model;
    outcore_schema *schema;
    check(outcore_model_open(argv[1], &model));
    check(outcore_schema_new(model, SCHEMA, &schema));

    // The pool has room for the world once, for each persona's own words, and for each character's budget.
    Prompt first = chat(model, TRADES[0], "A");
    size_t world_tokens = shared(first, chat(model, TRADES[1], "A"));
    outcore_options options = {.size = sizeof options, .ctx_size = TOKENS, .parallel = count, .ubatch_size = 128};
    options.pages = world_tokens / PAGE + 1 + personas * 3 + count * (BUDGET / PAGE + 1);
    outcore_plan_info plan = {.size = sizeof plan};
    check(outcore_plan(model, &options, &plan));
    options.pages += plan.state_pages * (1 + personas + count);
    outcore_engine *engine;
    check(outcore_load(model, &options, NULL, NULL, &engine));

    outcore_prefix world, roles[10];
    check(outcore_prefix_new(engine, 0, 0, first.ids, world_tokens, &world));
    for (int i = 0; i < personas; i++) {
        Prompt own = chat(model, TRADES[i], "A");
        size_t end = shared(own, chat(model, TRADES[i], "B"));
        check(outcore_prefix_new(engine, world, 0, own.ids + world_tokens, end - world_tokens, &roles[i]));
    }
    check(outcore_prefix_release(engine, world));

    outcore_sequence characters[MOST];
    for (int i = 0; i < count; i++) {
        check(outcore_sequence_new(engine, roles[i % personas], BUDGET, &characters[i]));
        Prompt prompt = chat(model, TRADES[i % personas], QUESTIONS[i / personas % 5]);
        outcore_request request = {.size = sizeof request, .tokens = prompt.ids, .token_count = prompt.count,
                                   .flags = OUTCORE_REQUEST_WHOLE, .max_tokens = REPLY, .schema = schema,
                                   .temp = 0.7f, .seed = i};
        check(outcore_submit(engine, characters[i], &request));
    }
    int frames = play(engine, characters, count);

    uint8_t *states[MOST];
    size_t lengths[MOST];
    for (int i = 0; i < count; i++) {
        char text[1024];
        size_t length;
        check(outcore_text(engine, characters[i], 0, text, sizeof text, &length));
        printf("%s: %.*s\n", TRADES[i % personas], (int)length, text);
        check(outcore_finish(engine, characters[i], NULL));
        outcore_status status = outcore_save(engine, characters[i], NULL, 0, &lengths[i]);
        if (status != OUTCORE_BUFFER_TOO_SHORT) check(status);
        states[i] = malloc(lengths[i]);
        check(outcore_save(engine, characters[i], states[i], lengths[i], &lengths[i]));
    }
    outcore_statistics statistics = {.size = sizeof statistics};
    check(outcore_engine_statistics(engine, &statistics));
    printf("%d frames, with %zu of %zu pages free and %zu shared\n", frames, statistics.free_pages,
           statistics.total_pages, statistics.shared_pages);

    outcore_answer before[MOST], after[MOST];
    go_on(engine, characters, count, before);
    check(outcore_engine_free(engine));
    check(outcore_load(model, &options, NULL, NULL, &engine));
    outcore_model_free(model);
    for (int i = 0; i < count; i++) {
        check(outcore_restore(engine, states[i], lengths[i], &characters[i]));
        free(states[i]);
    }
    go_on(engine, characters, count, after);
    int same = 0;
    for (int i = 0; i < count; i++) same += strcmp(before[i].logits_digest, after[i].logits_digest) == 0;
    printf("%d of %d went on with the same bits after a restore\n", same, count);
    check(outcore_engine_free(engine));
    outcore_schema_free(schema);
    return same != count;
}
