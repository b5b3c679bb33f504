/* The simulated GPU: memory that the test can read, and streams that timers advance.
 *
 * As on a real one, work runs some time after it is enqueued, and freeing, unpinning and loading
 * kernels wait for every stream of the process. It has no IPC handles and no graphs. */
#include "tests/sim/gpu.h"

#include <stdio.h>
#include <sys/mman.h>

#include "tests/support/fake_program.h"

#define LAUNCH_NS (4 * SV_NS_PER_US)
#define LONGEST_LOOK_NS SV_NS_PER_MS /* a stream that waits looks at its flag ever less often */

struct work {
    bool (*run)(void *argument);
    struct work *prev, *next;
    max_align_t argument[];
};

struct stream {
    struct sim_timer timer;
    struct sim_process *process;
    struct work *queue;
    uint64_t enqueued, finished;
    uint64_t stall_until; /* the count of finished work that the driver waits for */
    uint64_t look_ns;
    struct stream *next;
};

/* The work of a stream up to some point. */
struct event {
    const struct stream *stream;
    uint64_t count;
};

struct allocation {
    struct sv_gpu_allocation known;
    struct allocation *prev, *next;
};

/* One for each process. Closed streams stay, since events may point to them. */
struct sim_driver {
    struct stream default_stream, *streams;
    struct allocation *allocations;
    bool is_stalled;
};

static bool is_free(void *driver)
{
    return !((struct sim_driver *)driver)->is_stalled;
}

static struct sim_driver *own_driver(void)
{
    struct sim_process *process = sim_own_process();
    if (process->driver == NULL) {
        process->driver = sim_alloc(sizeof(*process->driver));
        process->driver->default_stream.process = process;
        process->driver->streams = &process->driver->default_stream;
    }
    return process->driver;
}

static struct sim_driver *enter_driver(void)
{
    struct sim_driver *driver = own_driver();
    while (driver->is_stalled)
        sim_await("another thread's CUDA call", is_free, driver, SV_NEVER);
    return driver;
}

static struct stream *stream_of(void *stream)
{
    struct sim_driver *driver = enter_driver();
    return stream != NULL ? stream : &driver->default_stream;
}

/* ---- Streams and events ---- */

static void advance(struct sim_timer *timer)
{
    struct stream *stream = SV_CONTAINER_OF(timer, struct stream, timer);
    struct work *work = stream->queue;
    if (stream->process->ended || work == NULL)
        return;
    stream->look_ns = sv_min(2 * stream->look_ns, LONGEST_LOOK_NS);
    if (work->run(work->argument)) {
        DL_DELETE(stream->queue, work);
        free(work);
        stream->finished++;
        stream->look_ns = LAUNCH_NS;
        sim_stir(stream->process);
    }
    if (stream->queue != NULL)
        sim_timer_set(timer, sim_now_ns() + 1 + sim_delay_ns(stream->look_ns), advance);
}

static void look_soon(struct stream *stream)
{
    stream->look_ns = LAUNCH_NS;
    sim_timer_set(&stream->timer, sim_now_ns() + 1 + sim_delay_ns(LAUNCH_NS), advance);
}

void sim_gpu_stir(struct sim_process *process)
{
    for (struct stream *stream = process->driver->streams; stream != NULL; stream = stream->next)
        if (stream->queue != NULL && stream->look_ns > LAUNCH_NS)
            look_soon(stream);
}

void *sim_gpu_enqueue(void *stream, bool (*run)(void *argument), size_t bytes)
{
    struct stream *on = stream_of(stream);
    struct work *work = sim_alloc(sizeof(*work) + bytes);
    work->run = run;
    if (on->queue == NULL)
        look_soon(on);
    DL_APPEND(on->queue, work);
    on->enqueued++;
    return work->argument;
}

static bool has_drained(void *driver)
{
    const struct stream *stream = ((struct sim_driver *)driver)->streams;
    while (stream != NULL && stream->finished >= stream->stall_until)
        stream = stream->next;
    return stream == NULL;
}

void sim_gpu_stall(void)
{
    struct sim_driver *driver = enter_driver();
    for (struct stream *stream = driver->streams; stream != NULL; stream = stream->next)
        stream->stall_until = stream->enqueued;
    driver->is_stalled = true;
    sim_await("all of the GPU's streams", has_drained, driver, SV_NEVER);
    driver->is_stalled = false;
    sim_notify(sim_own_process());
}

static int stall(struct sv_gpu *gpu)
{
    (void)gpu;
    sim_gpu_stall();
    return SV_OK;
}

static int stream_open(struct sv_gpu *gpu, void **stream_p)
{
    (void)gpu;
    struct sim_driver *driver = enter_driver();
    struct stream *stream = *stream_p = sim_alloc(sizeof(*stream));
    stream->process = sim_own_process();
    LL_PREPEND(driver->streams, stream);
    return SV_OK;
}

static void stream_close(struct sv_gpu *gpu, void *stream)
{
    (void)gpu, (void)stream;
    enter_driver();
}

static bool is_reached(void *argument)
{
    const struct event *event = argument;
    return event->stream == NULL || event->stream->finished >= event->count;
}

static int event_open(struct sv_gpu *gpu, void **event_p)
{
    (void)gpu;
    enter_driver();
    *event_p = sim_alloc(sizeof(struct event));
    return SV_OK;
}

static void event_close(struct sv_gpu *gpu, void *event)
{
    (void)gpu;
    free(event);
}

static int event_record(struct sv_gpu *gpu, void *event, void *stream)
{
    (void)gpu;
    const struct stream *on = stream_of(stream);
    *(struct event *)event = (struct event){ on, on->enqueued };
    return SV_OK;
}

static int event_test(struct sv_gpu *gpu, void *event)
{
    (void)gpu;
    enter_driver();
    return is_reached(event) ? SV_OK : SV_EAGAIN;
}

static int stream_sync(struct sv_gpu *gpu, void *stream)
{
    struct event event;
    event_record(gpu, &event, stream);
    sim_await("a stream", is_reached, &event, SV_NEVER);
    return SV_OK;
}

static int stream_captures(struct sv_gpu *gpu, void *stream, bool *captures_p)
{
    (void)gpu, (void)stream;
    *captures_p = false;
    return SV_OK;
}

/* ---- Memory ---- */

static int alloc(struct sv_gpu *gpu, uint64_t bytes, void **data_p)
{
    static uint64_t last_id;
    struct sim_driver *driver = enter_driver();
    struct allocation *made = sim_alloc(sizeof(*made));
    *data_p = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                   -1, 0);
    if (*data_p == MAP_FAILED)
        sim_fail("cannot map GPU memory");
    made->known = (struct sv_gpu_allocation){ gpu->index, *data_p, bytes, ++last_id, false };
    DL_APPEND(driver->allocations, made);
    return SV_OK;
}

static struct allocation *find(const void *data)
{
    struct allocation *found = own_driver()->allocations;
    while (found != NULL && (uintptr_t)data - (uintptr_t)found->known.base >= found->known.bytes)
        found = found->next;
    return found;
}

static void release(struct sv_gpu *gpu, void *data)
{
    (void)gpu;
    sim_gpu_stall();
    struct allocation *found = find(data);
    if (found == NULL || found->known.base != data)
        sim_fail("what is freed is no allocation of the GPU's");
    DL_DELETE(own_driver()->allocations, found);
    munmap(data, found->known.bytes);
    free(found);
}

static int locate(struct sv_gpu *gpu, const void *data, struct sv_gpu_allocation *allocation)
{
    (void)gpu;
    const struct allocation *found = find(data);
    *allocation = found != NULL ? found->known : (struct sv_gpu_allocation){ .gpu = -1 };
    return SV_OK;
}

static int pin(struct sv_gpu *gpu, void *data, uint64_t bytes)
{
    (void)gpu, (void)data, (void)bytes;
    enter_driver();
    return SV_OK;
}

static void unpin(struct sv_gpu *gpu, void *data)
{
    (void)gpu, (void)data;
    sim_gpu_stall();
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the op's signature */
static int ipc_export(struct sv_gpu *gpu, void *base, uint8_t handle[SV_GPU_IPC_BYTES])
{
    (void)gpu, (void)base, (void)handle;
    return sv_fail(SV_EDEVICE, "the simulated GPU has no IPC handles");
}

static int flush_nic_writes(struct sv_gpu *gpu)
{
    (void)gpu;
    return SV_OK;
}

/* ---- Work ---- */

#define ENQUEUE(stream, run, type) (*(type *)sim_gpu_enqueue(stream, run, sizeof(type)))

struct flag {
    void *at;
    uint64_t value;
};

static bool has_flag_reached(void *argument)
{
    const struct flag *flag = argument;
    return (int32_t)(*(uint32_t *)flag->at - (uint32_t)flag->value) >= 0;
}

static int stream_wait_flag(struct sv_gpu *gpu, void *stream, uint32_t *flag, uint32_t value)
{
    (void)gpu;
    ENQUEUE(stream, has_flag_reached, struct flag) = (struct flag){ flag, value };
    return SV_OK;
}

static bool has_bits(void *argument)
{
    const struct flag *flag = argument;
    return (*(uint64_t *)flag->at & flag->value) != 0;
}

static int stream_wait_bits(struct sv_gpu *gpu, void *stream, uint64_t *word, uint64_t bits)
{
    (void)gpu;
    ENQUEUE(stream, has_bits, struct flag) = (struct flag){ word, bits };
    return SV_OK;
}

static bool set_flag(void *argument)
{
    const struct flag *flag = argument;
    *(uint32_t *)flag->at = (uint32_t)flag->value;
    return true;
}

static int stream_set_flag(struct sv_gpu *gpu, void *stream, uint32_t *flag, uint32_t value)
{
    (void)gpu;
    ENQUEUE(stream, set_flag, struct flag) = (struct flag){ flag, value };
    return SV_OK;
}

static int stream_wait_event(struct sv_gpu *gpu, void *stream, void *event)
{
    (void)gpu;
    ENQUEUE(stream, is_reached, struct event) = *(struct event *)event;
    return SV_OK;
}

static bool run_copy(void *argument)
{
    const struct sv_gpu_copy *copy = argument;
    for (uint64_t row = 0; row < copy->rows && !sim_opts.has_hollow_gpus; row++) {
        char *to = (char *)copy->to + row * copy->to_stride;
        if (copy->from != NULL)
            memmove(to, (const char *)copy->from + row * copy->from_stride, copy->run_bytes);
        else
            memset(to, 0, copy->run_bytes);
    }
    return true;
}

static int copy(struct sv_gpu *gpu, void *stream, const struct sv_gpu_copy *what)
{
    (void)gpu;
    ENQUEUE(stream, run_copy, struct sv_gpu_copy) = *what;
    return SV_OK;
}

static int zero(struct sv_gpu *gpu, void *stream, void *data, uint64_t bytes)
{
    return copy(gpu, stream, &(struct sv_gpu_copy){ .to = data, .run_bytes = bytes, .rows = 1 });
}

static bool run_list(void *argument)
{
    const struct sv_copy_list *list = *(const struct sv_copy_list **)argument;
    for (const struct sv_listed_copy *one = list->copies; one < list->copies + list->count; one++)
        run_copy(&(struct sv_gpu_copy){
            .to = one->to, .from = one->from, .run_bytes = one->bytes, .rows = one->bytes > 0 });
    return true;
}

static int copy_list(struct sv_gpu *gpu, void *stream, const struct sv_copy_list *list, void *room,
                     uint64_t usual_bytes)
{
    (void)gpu, (void)room, (void)usual_bytes;
    ENQUEUE(stream, run_list, const struct sv_copy_list *) = list;
    return SV_OK;
}

struct launch {
    struct sv_reduction reduction;
    struct sv_operand operands[];
};

static bool run_launch(void *launch)
{
    if (!sim_opts.has_hollow_gpus)
        sv_reduce_cpu(sv_isa_best(), &((struct launch *)launch)->reduction);
    return true;
}

static int reduce(struct sv_gpu *gpu, void *stream, const struct sv_reduction *reduction)
{
    (void)gpu;
    if (reduction->stepping != NULL)
        sim_fail("the simulated GPU takes no optimizer's step");
    uint32_t in_count = reduction->in_count, count = in_count + reduction->out_count;
    struct launch *launch =
        sim_gpu_enqueue(stream, run_launch, sizeof(*launch) + count * sizeof(struct sv_operand));
    for (uint32_t i = 0; i < count; i++)
        launch->operands[i] = i < in_count ? reduction->in[i] : reduction->out[i - in_count];
    launch->reduction = *reduction;
    launch->reduction.in = launch->operands;
    launch->reduction.out = launch->operands + in_count;
    return SV_OK;
}

static void *reach(const void *data, uint64_t bytes)
{
    (void)bytes;
    return (void *)data;
}

static int run_program(struct sv_gpu *gpu, void *stream, struct sv_program *program)
{
    (void)gpu;
    ENQUEUE(stream, fake_run_advance, struct fake_run) =
        (struct fake_run){ reach, sim_opts.has_hollow_gpus, .program = *program };
    return SV_OK;
}

/* ---- The GPU ---- */

static int gpu_open(int index, struct sv_gpu **gpu_p)
{
    own_driver();
    *gpu_p = sim_alloc(sizeof(**gpu_p));
    **gpu_p = (struct sv_gpu){ .ops = &sim_gpu_ops, .index = index };
    snprintf((*gpu_p)->bus_id, SV_GPU_BUS_ID_BYTES, "0000:%02x:00.0", index);
    return SV_OK;
}

static void gpu_close(struct sv_gpu *gpu)
{
    free(gpu);
}

const struct sv_gpu_ops sim_gpu_ops = {
    .open = gpu_open,
    .close = gpu_close,
    .alloc = alloc,
    .free = release,
    .locate = locate,
    .pin = pin,
    .unpin = unpin,
    .ipc_export = ipc_export,
    .flush_nic_writes = flush_nic_writes,
    .stream_open = stream_open,
    .stream_close = stream_close,
    .stream_sync = stream_sync,
    .stream_wait_flag = stream_wait_flag,
    .stream_wait_bits = stream_wait_bits,
    .stream_set_flag = stream_set_flag,
    .stream_captures = stream_captures,
    .stream_wait_event = stream_wait_event,
    .copy = copy,
    .zero = zero,
    .sync = stall,
    .event_open = event_open,
    .event_close = event_close,
    .event_record = event_record,
    .event_test = event_test,
    .load_kernels = stall,
    .reduce = reduce,
    .copy_list = copy_list,
    .run_program = run_program,
    .nccl = &sim_nccl_ops,
};

/* The library would count the members of every simulated process. Servers have no GPU here. */
REPLACE(bool, sv_process_has_one_gpu_member, (void))
{
    return true;
}
