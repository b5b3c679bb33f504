/* The stand-in GPU: its memory, and the work that touches it. */
#include "tests/support/fake_gpu.h"

#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

#include "src/base/error.h"
#include "src/base/util.h"
#include "tests/support/fake_program.h"
#include "tests/support/fake_stream.h"

enum {
    MAX_OPERANDS = 32,
};

struct allocation {
    char *seen, *real;
    uint64_t bytes, id;
    int gpu, memfd;
    struct allocation *prev, *next;
};

struct handle {
    int pid, memfd;
    uint64_t bytes;
};

/* Like a driver, this is one per process. */
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct allocation *allocations, *reservations, *pins;
static struct allocation last_freed; /* its addresses stay reserved */
static bool is_exposed, has_private_steps;
static uint64_t last_id;
static _Atomic int *_Atomic ipc_refusals;

static struct allocation *find_in(struct allocation *const *list, const void *data)
{
    pthread_mutex_lock(&mutex);
    struct allocation *found;
    DL_FOREACH(*list, found) {
        if ((uintptr_t)data - (uintptr_t)found->seen < found->bytes)
            break;
    }
    pthread_mutex_unlock(&mutex);
    return found;
}

static struct allocation *find(const void *data)
{
    return find_in(&allocations, data);
}

void *fake_gpu_bytes(const void *data)
{
    struct allocation *found = find(data);
    return found != NULL ? found->real + ((const char *)data - found->seen) : (void *)data;
}

/* Addresses without pages; anywhere if `at` is NULL. */
static char *reserve(char *at, uint64_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at != NULL ? MAP_FIXED : 0);
    return must(mmap(at, bytes, PROT_NONE, flags, -1, 0));
}

static void map_file(char *at, int memfd, uint64_t bytes)
{
    must(mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memfd, 0));
}

static void *add_allocation_at(struct sv_gpu *gpu, char *seen, char *real, int memfd,
                               uint64_t bytes)
{
    struct allocation *added = must(malloc(sizeof(*added)));
    *added = (struct allocation){ seen, real, bytes, .gpu = gpu->index, .memfd = memfd };
    map_file(real, memfd, bytes);
    if (is_exposed)
        map_file(seen, memfd, bytes);
    pthread_mutex_lock(&mutex);
    added->id = ++last_id;
    DL_APPEND(allocations, added);
    pthread_mutex_unlock(&mutex);
    return seen;
}

static struct allocation swap_last_freed(struct allocation next)
{
    pthread_mutex_lock(&mutex);
    struct allocation last = last_freed;
    last_freed = next;
    pthread_mutex_unlock(&mutex);
    return last;
}

static void unreserve(struct allocation range)
{
    if (range.seen != NULL)
        munmap(range.seen, range.bytes);
}

/* As a driver does, this reuses the address that was just freed if the size is the same. */
static void *add_allocation(struct sv_gpu *gpu, int memfd, uint64_t bytes)
{
    struct allocation last = swap_last_freed((struct allocation){ 0 });
    if (last.bytes != bytes)
        unreserve(last);
    char *seen = reserve(last.bytes == bytes ? last.seen : NULL, bytes);
    return add_allocation_at(gpu, seen, reserve(NULL, bytes), memfd, bytes);
}

static int new_pages(uint64_t bytes)
{
    fake_gpu_await_driver();
    int memfd = memfd_create("fake-gpu", MFD_CLOEXEC);
    if (memfd < 0 || ftruncate(memfd, (off_t)bytes) != 0)
        abort();
    return memfd;
}

static int fake_alloc(struct sv_gpu *gpu, uint64_t bytes, void **data_p)
{
    *data_p = add_allocation(gpu, new_pages(bytes), bytes);
    return SV_OK;
}

static void fake_free(struct sv_gpu *gpu, void *data)
{
    (void)gpu;
    fake_gpu_stall();
    pthread_mutex_lock(&mutex);
    struct allocation *found = must(find(data));
    DL_DELETE(allocations, found);
    pthread_mutex_unlock(&mutex);
    reserve(found->seen, found->bytes);
    if (find_in(&reservations, data) != NULL) {
        reserve(found->real, found->bytes);
    } else {
        unreserve(swap_last_freed(*found));
        munmap(found->real, found->bytes);
    }
    close(found->memfd);
    free(found);
}

char *fake_gpu_reserve(uint64_t bytes)
{
    struct allocation *added = must(malloc(sizeof(*added)));
    *added = (struct allocation){ reserve(NULL, bytes), reserve(NULL, bytes), .bytes = bytes };
    pthread_mutex_lock(&mutex);
    DL_APPEND(reservations, added);
    pthread_mutex_unlock(&mutex);
    return added->seen;
}

static void map_step(struct sv_gpu *gpu, char *at, int memfd, uint64_t bytes)
{
    const struct allocation *range = must(find_in(&reservations, at));
    add_allocation_at(gpu, at, range->real + (at - range->seen), memfd, bytes);
}

void fake_gpu_map(struct sv_gpu *gpu, char *at, uint64_t bytes)
{
    map_step(gpu, at, new_pages(bytes), bytes);
}

void fake_gpu_expose(void)
{
    is_exposed = true;
}

uint64_t fake_gpu_held_bytes(pid_t pid)
{
    char pattern[64];
    glob_t found;
    snprintf(pattern, sizeof(pattern), "/proc/%d/fd/*", pid);
    if (glob(pattern, 0, NULL, &found) != 0)
        fake_gpu_abort("there is no process %d", pid);
    uint64_t bytes = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char name[64] = "";
        struct stat file;
        if (readlink(found.gl_pathv[i], name, sizeof(name) - 1) > 0 &&
            strstr(name, "memfd:fake-gpu") != NULL && stat(found.gl_pathv[i], &file) == 0)
            bytes += (uint64_t)file.st_size;
    }
    globfree(&found);
    return bytes;
}

static int fake_locate(struct sv_gpu *gpu, const void *data, struct sv_gpu_allocation *allocation)
{
    (void)gpu;
    pthread_mutex_lock(&mutex); /* another thread may be freeing it */
    struct allocation *found = find(data);
    *allocation = (struct sv_gpu_allocation){ .gpu = -1 };
    if (found != NULL)
        *allocation =
            (struct sv_gpu_allocation){ found->gpu, found->seen, found->bytes, found->id, false };
    pthread_mutex_unlock(&mutex);
    return SV_OK;
}

static int fake_pin(struct sv_gpu *gpu, void *data, uint64_t bytes)
{
    (void)gpu;
    struct allocation *pin = must(malloc(sizeof(*pin))), *other;
    *pin = (struct allocation){ .seen = data, .bytes = bytes };
    pthread_mutex_lock(&mutex);
    DL_FOREACH(pins, other) {
        if (sv_ranges_overlap(data, bytes, other->seen, other->bytes))
            fake_gpu_abort("memory at %p is pinned twice, which CUDA refuses", data);
    }
    DL_APPEND(pins, pin);
    pthread_mutex_unlock(&mutex);
    return SV_OK;
}

static void fake_unpin(struct sv_gpu *gpu, void *data)
{
    (void)gpu;
    fake_gpu_stall();
    pthread_mutex_lock(&mutex);
    struct allocation *pin = must(find_in(&pins, data));
    DL_DELETE(pins, pin);
    pthread_mutex_unlock(&mutex);
    free(pin);
}

static int fake_ipc_export(struct sv_gpu *gpu, void *base, uint8_t handle[SV_GPU_IPC_BYTES])
{
    (void)gpu;
    if (find_in(&reservations, base) != NULL)
        return sv_fail(SV_EDEVICE, "memory that was mapped in steps has no IPC handle");
    struct allocation *found = must(find(base));
    memcpy(handle, &(struct handle){ getpid(), found->memfd, found->bytes }, sizeof(struct handle));
    return SV_OK;
}

void fake_gpu_refuse_ipc(_Atomic int *refusals)
{
    ipc_refusals = refusals;
}

static int fake_ipc_open(struct sv_gpu *gpu, const uint8_t handle[SV_GPU_IPC_BYTES], void **base_p)
{
    if (ipc_refusals != NULL) {
        ++*ipc_refusals;
        return sv_fail(SV_EDEVICE, "the fake GPU was told to open no IPC handle");
    }
    struct handle given;
    memcpy(&given, handle, sizeof(given));
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", given.pid, given.memfd);
    int memfd = given.pid != getpid() ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (memfd < 0)
        return sv_fail(SV_EDEVICE, "the fake GPU cannot open %s", path);
    *base_p = add_allocation(gpu, memfd, given.bytes);
    return SV_OK;
}

void fake_gpu_keep_steps_private(void)
{
    has_private_steps = true;
}

static int fake_step_export(struct sv_gpu *gpu, void *base, int *fd_p)
{
    (void)gpu;
    if (has_private_steps || find_in(&reservations, base) == NULL)
        return sv_fail(SV_EDEVICE, "this memory of the fake GPU has no descriptor");
    const struct allocation *found = must(find(base));
    *fd_p = fcntl(found->memfd, F_DUPFD_CLOEXEC, 0);
    return SV_OK;
}

static int fake_range_open(struct sv_gpu *gpu, uint64_t bytes, void **base_p)
{
    (void)gpu;
    fake_gpu_await_driver();
    *base_p = fake_gpu_reserve(bytes);
    return SV_OK;
}

static int fake_range_map(struct sv_gpu *gpu, void *at, uint64_t bytes, int fd)
{
    fake_gpu_await_driver();
    if (ipc_refusals != NULL) {
        ++*ipc_refusals;
        return sv_fail(SV_EDEVICE, "the fake GPU was told to map no other process's memory");
    }
    map_step(gpu, at, fcntl(fd, F_DUPFD_CLOEXEC, 0), bytes);
    return SV_OK;
}

static void fake_range_close(struct sv_gpu *gpu, void *base, uint64_t mapped_bytes, uint64_t bytes)
{
    for (char *at = base; at < (char *)base + mapped_bytes;) {
        const struct allocation step = *(struct allocation *)must(find(at));
        fake_free(gpu, at);
        at += step.bytes;
    }
    pthread_mutex_lock(&mutex);
    struct allocation *range = must(find_in(&reservations, base));
    DL_DELETE(reservations, range);
    pthread_mutex_unlock(&mutex);
    munmap(range->seen, bytes);
    munmap(range->real, bytes);
    free(range);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the op's signature */
static int fake_dmabuf_export(struct sv_gpu *gpu, void *data, uint64_t bytes, int *fd_p)
{
    (void)gpu, (void)data, (void)bytes, (void)fd_p;
    return sv_fail(SV_EDEVICE, "the fake GPU has no dma-buf");
}

static int fake_flush_nic_writes(struct sv_gpu *gpu)
{
    (void)gpu;
    return SV_OK;
}

static bool lies_in(struct allocation *const *list, const void *data, uint64_t bytes)
{
    const struct allocation *found = find_in(list, data);
    return found != NULL && bytes <= found->bytes - ((const char *)data - found->seen);
}

static void require_pinned(const char *what, const void *data, uint64_t bytes, uint64_t alignment)
{
    if (!lies_in(&pins, data, bytes))
        fake_gpu_abort("%s at %p is not pinned", what, data);
    if ((uintptr_t)data % alignment != 0)
        fake_gpu_abort("%s at %p is not aligned to %" PRIu64, what, data, alignment);
}

struct flag_work {
    uint32_t *flag, value;
};

static bool run_flag_wait(void *argument)
{
    const struct flag_work *wait = argument;
    return (int32_t)(__atomic_load_n(wait->flag, __ATOMIC_ACQUIRE) - wait->value) >= 0;
}

static int fake_stream_wait_flag(struct sv_gpu *gpu, void *stream, uint32_t *flag, uint32_t value)
{
    (void)gpu;
    require_pinned("a flag", flag, sizeof(*flag), sizeof(*flag));
    fake_gpu_enqueue(stream, run_flag_wait, &(struct flag_work){ flag, value },
                     sizeof(struct flag_work));
    return SV_OK;
}

struct bits_wait {
    uint64_t *word, bits;
};

static bool run_bits_wait(void *argument)
{
    const struct bits_wait *wait = argument;
    require_pinned("a word", wait->word, sizeof(uint64_t), sizeof(uint64_t));
    /* The halves are stored apart, and ThreadSanitizer pairs a load with a store by address. */
    const uint32_t *halves = (const void *)wait->word;
    uint32_t seen[2] = { __atomic_load_n(&halves[0], __ATOMIC_ACQUIRE),
                         __atomic_load_n(&halves[1], __ATOMIC_ACQUIRE) };
    uint64_t word;
    memcpy(&word, seen, sizeof(word));
    return (word & wait->bits) != 0;
}

static int fake_stream_wait_bits(struct sv_gpu *gpu, void *stream, uint64_t *word, uint64_t bits)
{
    (void)gpu;
    require_pinned("a word", word, sizeof(*word), sizeof(*word));
    fake_gpu_enqueue(stream, run_bits_wait, &(struct bits_wait){ word, bits },
                     sizeof(struct bits_wait));
    fake_stream_set_going(stream);
    return SV_OK;
}

static bool run_flag_store(void *argument)
{
    const struct flag_work *store = argument;
    require_pinned("a flag", store->flag, sizeof(uint32_t), sizeof(uint32_t));
    __atomic_store_n(store->flag, store->value, __ATOMIC_SEQ_CST);
    return true;
}

static int fake_stream_set_flag(struct sv_gpu *gpu, void *stream, uint32_t *flag, uint32_t value)
{
    (void)gpu;
    require_pinned("a flag", flag, sizeof(*flag), sizeof(*flag));
    fake_gpu_enqueue(stream, run_flag_store, &(struct flag_work){ flag, value },
                     sizeof(struct flag_work));
    fake_stream_set_going(stream);
    return SV_OK;
}

static bool run_copy(void *argument)
{
    const struct sv_gpu_copy *copy = argument;
    char *to = fake_gpu_bytes(copy->to);
    const char *from = fake_gpu_bytes(copy->from);
    for (uint64_t row = 0; row < copy->rows; row++)
        memcpy(to + row * copy->to_stride, from + row * copy->from_stride, copy->run_bytes);
    return true;
}

static int fake_copy(struct sv_gpu *gpu, void *stream, const struct sv_gpu_copy *copy)
{
    (void)gpu;
    fake_gpu_enqueue(stream, run_copy, copy, sizeof(*copy));
    return SV_OK;
}

struct zeroing {
    void *data;
    uint64_t bytes;
};

static bool run_zeroing(void *argument)
{
    const struct zeroing *zeroing = argument;
    if (!lies_in(&allocations, zeroing->data, zeroing->bytes))
        fake_gpu_abort("what is zeroed at %p is not within GPU memory", zeroing->data);
    memset(fake_gpu_bytes(zeroing->data), 0, zeroing->bytes);
    return true;
}

static int fake_zero(struct sv_gpu *gpu, void *stream, void *data, uint64_t bytes)
{
    (void)gpu;
    if (bytes > 0)
        fake_gpu_enqueue(stream, run_zeroing, &(struct zeroing){ data, bytes },
                         sizeof(struct zeroing));
    return SV_OK;
}

struct launch {
    struct sv_reduction reduction;
    struct sv_stepping stepping;
    struct sv_operand operands[MAX_OPERANDS];
};

static void reach_operands(struct sv_operand *operands, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        void *data = operands[i].data;
        if (find(data) == NULL && find_in(&pins, data) == NULL)
            fake_gpu_abort("an operand at %p is neither GPU memory nor pinned", data);
        operands[i].data = fake_gpu_bytes(data);
    }
}

static bool run_launch(void *argument)
{
    struct launch launch = *(struct launch *)argument;
    struct sv_reduction *reduction = &launch.reduction;
    reach_operands(launch.operands, reduction->in_count + reduction->out_count);
    reduction->in = launch.operands;
    reduction->out = launch.operands + reduction->in_count;
    if (reduction->stepping != NULL) {
        reach_operands(&launch.stepping.weights, 1);
        reach_operands(launch.stepping.state, launch.stepping.rule.states);
        reach_operands(launch.stepping.new_state, launch.stepping.rule.states);
        reach_operands(&launch.stepping.new_weights, launch.stepping.new_weights.data != NULL);
        reduction->stepping = &launch.stepping;
    }
    sv_reduce_cpu(sv_isa_best(), reduction);
    return true;
}

static int fake_reduce(struct sv_gpu *gpu, void *stream, const struct sv_reduction *reduction)
{
    (void)gpu;
    struct launch launch = { .reduction = *reduction };
    if (reduction->in_count + reduction->out_count > MAX_OPERANDS)
        abort();
    if (reduction->stepping != NULL)
        launch.stepping = *reduction->stepping;
    if (launch.stepping.rule.kind == SV_CUSTOM)
        fake_gpu_abort("a custom update cannot run on a GPU");
    memcpy(launch.operands, reduction->in, reduction->in_count * sizeof(struct sv_operand));
    if (reduction->out_count > 0)
        memcpy(launch.operands + reduction->in_count, reduction->out,
               reduction->out_count * sizeof(struct sv_operand));
    fake_gpu_enqueue(stream, run_launch, &launch, sizeof(launch));
    return SV_OK;
}

static void *reach(const void *data, uint64_t bytes)
{
    const char *at = data, *end = at + bytes; /* it may go on through adjacent mappings */
    for (const struct allocation *found; !lies_in(&allocations, at, (uint64_t)(end - at)) &&
                                         (found = find_in(&allocations, at)) != NULL;)
        at = found->seen + found->bytes;
    if (!lies_in(&allocations, at, (uint64_t)(end - at)))
        require_pinned("what a kernel uses outside GPU memory", data, bytes, 1);
    return fake_gpu_bytes(data);
}

static bool run_list(void *argument)
{
    const struct sv_copy_list *list = *(const struct sv_copy_list **)argument;
    require_pinned("a list", list, SV_COPY_LIST_MIN_BYTES, SV_COPY_LIST_MIN_BYTES);
    /* Once, as a GPU fetches it: a channel that fails empties its lists at any moment. */
    uint64_t count = __atomic_load_n(&list->count, __ATOMIC_RELAXED);
    require_pinned("a list's end", list->copies, count * sizeof(list->copies[0]), 1);
    /* Backwards, since a GPU keeps no order. */
    for (uint64_t i = count; i-- > 0;) {
        struct sv_listed_copy copy = list->copies[i];
        if (copy.bytes > 0)
            memcpy(reach(copy.to, copy.bytes), reach(copy.from, copy.bytes), copy.bytes);
    }
    return true;
}

static int fake_copy_list(struct sv_gpu *gpu, void *stream, const struct sv_copy_list *list,
                          void *room, uint64_t usual_bytes)
{
    (void)gpu, (void)usual_bytes;
    if (!lies_in(&allocations, room, SV_COPY_LIST_MIN_BYTES))
        abort();
    require_pinned("a list", list, SV_COPY_LIST_MIN_BYTES, SV_COPY_LIST_MIN_BYTES);
    fake_gpu_enqueue(stream, run_list, &list, sizeof(list));
    return SV_OK;
}

static int fake_run_program(struct sv_gpu *gpu, void *stream, struct sv_program *program)
{
    (void)gpu;
    fake_gpu_enqueue(stream, fake_run_advance, &(struct fake_run){ reach, .program = *program },
                     sizeof(struct fake_run));
    fake_stream_set_going(stream);
    return SV_OK;
}

static int fake_load_kernels(struct sv_gpu *gpu)
{
    (void)gpu;
    fake_gpu_stall();
    return SV_OK;
}

static int fake_open(int index, struct sv_gpu **gpu_p)
{
    *gpu_p = fake_gpu_open(index);
    return SV_OK;
}

static void fake_close(struct sv_gpu *gpu)
{
    free(gpu);
}

const struct sv_gpu_ops fake_gpu_ops = {
    .open = fake_open,
    .close = fake_close,
    .alloc = fake_alloc,
    .free = fake_free,
    .locate = fake_locate,
    .pin = fake_pin,
    .unpin = fake_unpin,
    .ipc_export = fake_ipc_export,
    .ipc_open = fake_ipc_open,
    .ipc_close = fake_free,
    .step_export = fake_step_export,
    .range_open = fake_range_open,
    .range_map = fake_range_map,
    .range_close = fake_range_close,
    .dmabuf_export = fake_dmabuf_export,
    .flush_nic_writes = fake_flush_nic_writes,
    .stream_open = fake_stream_open,
    .stream_close = fake_stream_close,
    .stream_sync = fake_stream_sync,
    .stream_wait_flag = fake_stream_wait_flag,
    .stream_wait_bits = fake_stream_wait_bits,
    .stream_set_flag = fake_stream_set_flag,
    .stream_captures = fake_stream_captures,
    .stream_wait_event = fake_stream_wait_event,
    .copy = fake_copy,
    .zero = fake_zero,
    .sync = fake_sync,
    .capture_begin = fake_capture_begin,
    .capture_end = fake_capture_end,
    .graph_launch = fake_graph_launch,
    .graph_close = fake_graph_close,
    .capture_id = fake_capture_id,
    .capture_wait = fake_capture_wait,
    .capture_record = fake_capture_record,
    .event_open = fake_event_open,
    .event_close = fake_event_close,
    .event_record = fake_event_record,
    .event_test = fake_event_test,
    .load_kernels = fake_load_kernels,
    .reduce = fake_reduce,
    .copy_list = fake_copy_list,
    .run_program = fake_run_program,
    .nccl = &fake_nccl_ops,
};

struct sv_gpu *fake_gpu_open(int index)
{
    struct sv_gpu *gpu = must(malloc(sizeof(*gpu)));
    *gpu = (struct sv_gpu){ .ops = &fake_gpu_ops, .index = index, .uuid = { (uint8_t)index } };
    snprintf(gpu->bus_id, sizeof(gpu->bus_id), "fa4e:%02x:00.0", index);
    return gpu;
}
