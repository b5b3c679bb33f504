/* Virtual time: the queue of timers, the random generator and the trace. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "tests/sim/internal.h"
#include "tests/support/suite.h"

struct sim_opts sim_opts;

static uint64_t now_ns, last_order, generator, trace_hash;
static struct sim_timer **heap; /* a binary heap, from index 1 */
static size_t heap_count, heap_capacity;

void sim_events_open(const struct sim_opts *opts)
{
    sim_opts = *opts;
    generator = opts->seed;
    generator = random_next(&generator); /* or neighbouring seeds could share a sequence */
}

void *sim_alloc(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (memory == NULL)
        sim_fail("out of memory");
    return memory;
}

uint64_t sim_now_ns(void)
{
    return now_ns;
}

uint64_t sim_random(uint64_t below)
{
    return random_next(&generator) % sv_max(below, 1);
}

uint64_t sim_delay_ns(uint64_t usual_ns)
{
    uint64_t luck = sim_opts.erratic ? sim_random(1024) : 1023;
    return 1 + sim_random(luck < 1 ? 5 * SV_NS_PER_MS : luck < 32 ? 200 * SV_NS_PER_US : usual_ns);
}

static bool is_before(const struct sim_timer *a, const struct sim_timer *b)
{
    return a->at_ns != b->at_ns ? a->at_ns < b->at_ns : a->order < b->order;
}

static void put(struct sim_timer *timer, size_t place)
{
    heap[place] = timer;
    timer->place = place;
}

/* Put the timer where it belongs, starting from a free place. */
static void sift(struct sim_timer *timer, size_t place)
{
    for (; place > 1 && is_before(timer, heap[place / 2]); place /= 2)
        put(heap[place / 2], place);
    for (size_t child; (child = 2 * place) <= heap_count; place = child) {
        child += child < heap_count && is_before(heap[child + 1], heap[child]);
        if (!is_before(heap[child], timer))
            break;
        put(heap[child], place);
    }
    put(timer, place);
}

static void unset(struct sim_timer *timer)
{
    if (timer->place == 0)
        return;
    struct sim_timer *last = heap[heap_count--];
    if (last != timer)
        sift(last, timer->place);
    timer->place = 0;
}

void sim_timer_set(struct sim_timer *timer, uint64_t at_ns, void (*fire)(struct sim_timer *))
{
    unset(timer);
    *timer = (struct sim_timer){ sv_max(at_ns, now_ns), ++last_order, 0, fire };
    if (at_ns == SV_NEVER)
        return;
    if (++heap_count >= heap_capacity) {
        heap_capacity = 2 * heap_count;
        struct sim_timer **larger = reallocarray(heap, heap_capacity, sizeof(*heap));
        if (larger == NULL)
            sim_fail("out of memory");
        heap = larger;
    }
    sift(timer, heap_count);
}

bool sim_fire_next(void)
{
    if (heap_count == 0 || heap[1]->at_ns > sim_opts.limit_ns)
        return false;
    struct sim_timer *timer = heap[1];
    unset(timer);
    now_ns = timer->at_ns;
    sim_hash(now_ns);
    sim_hash(timer->order);
    timer->fire(timer);
    return true;
}

void sim_hash(uint64_t value)
{
    uint64_t state = trace_hash ^ value;
    trace_hash = random_next(&state);
}

uint64_t sim_trace_hash(void)
{
    return trace_hash;
}

static void print(const char *text)
{
    fprintf(stderr, "seed %" PRIu64 ", %.6f s, %s: %s\n", sim_opts.seed, (double)now_ns / 1e9,
            sim_self != NULL ? sim_own_process()->name : "outside the run", text);
}

void sim_note(const char *format, ...)
{
    char text[SV_ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    /* What follows a colon is the library's wording, which may hold an address. */
    for (const char *each = text; *each != '\0' && *each != ':'; each++)
        sim_hash((unsigned char)*each);
    if (sim_opts.verbose)
        print(text);
}

void sim_fail(const char *format, ...)
{
    char text[2 * SV_ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    print(text);
    quick_exit(EXIT_FAILURE);
}
