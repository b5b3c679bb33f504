/* The least that a round trip between two processes on one GPU must do. The worker's stream copies
 * the request into the server's memory, raises a flag, waits for the flag that the server's CPU
 * raises, and copies the answer back. The server makes no GPU call in timed rounds.
 *
 * A graph cannot change the values of its flags, so the CPU that has seen one lowers it. */
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bench/peers/gpu_loop.h"
#include "bench/peers/pair.h"
#include "src/base/util.h"

enum {
    FROM_HOST,
    FROM_GRAPH,
};

enum {
    LOOKS_PER_YIELD = 100000, /* so that a round at full speed has none */
};

struct flags {
    _Alignas(128) uint32_t called;
    _Alignas(128) uint32_t answered;
};

struct buffers {
    void *in, *out;
};

static struct sv_gpu *gpu;
static void *stream, *graph;
static struct flags *flags;
static struct buffers own, servers;

static void copy(void *to, const void *from, size_t bytes)
{
    gpu_check(
        gpu->ops->copy(gpu, stream, &(struct sv_gpu_copy){ to, from, bytes, 1, bytes, bytes }));
}

static void put_on_stream(const struct pair *pair)
{
    copy(servers.in, own.out, pair->out_bytes);
    gpu_check(gpu->ops->stream_set_flag(gpu, stream, &flags->called, 1));
    gpu_check(gpu->ops->stream_wait_flag(gpu, stream, &flags->answered, 1));
    copy(own.in, servers.out, pair->in_bytes);
}

static void send_out(const struct pair *pair)
{
    if (pair->serves)
        __atomic_store_n(&flags->answered, 1, __ATOMIC_RELEASE);
    else if (graph != NULL)
        gpu_check(gpu->ops->graph_launch(gpu, graph, stream));
    else
        put_on_stream(pair);
}

static const char *receive_in(const struct pair *pair)
{
    if (pair->serves) {
        for (unsigned looks = 1; !__atomic_load_n(&flags->called, __ATOMIC_ACQUIRE); looks++)
            if (looks % LOOKS_PER_YIELD == 0)
                sched_yield();
    } else {
        gpu_check(gpu->ops->stream_sync(gpu, stream));
    }
    __atomic_store_n(pair->serves ? &flags->called : &flags->answered, 0, __ATOMIC_SEQ_CST);
    return pair->in;
}

static void upload(const struct pair *pair)
{
    copy(own.out, pair->out, pair->out_bytes);
    gpu_check(gpu->ops->stream_sync(gpu, stream));
}

static void download(const struct pair *pair)
{
    copy(pair->in, own.in, pair->in_bytes);
    gpu_check(gpu->ops->stream_sync(gpu, stream));
}

/* The server offers one of its buffers, and the worker maps it. */
static void share(const struct pair *pair, void *offered, void **mapped_p)
{
    uint8_t handle[SV_GPU_IPC_BYTES] = { 0 };
    if (pair->serves) {
        gpu_check(gpu->ops->ipc_export(gpu, offered, handle));
        pair_tell(pair, handle, sizeof handle);
    } else {
        pair_hear(pair, handle, sizeof handle);
        gpu_check(gpu->ops->ipc_open(gpu, handle, mapped_p));
    }
}

static void open_gpu(const struct pair *pair)
{
    gpu = gpu_open_chosen();
    gpu_check(gpu->ops->stream_open(gpu, &stream));
    /* Smaller allocations would share one block of the driver, and so one IPC handle. */
    gpu_check(gpu->ops->alloc(gpu, sv_max(pair->in_bytes, 2 * SV_MIB), &own.in));
    gpu_check(gpu->ops->alloc(gpu, sv_max(pair->out_bytes, 2 * SV_MIB), &own.out));
    gpu_check(gpu->ops->pin(gpu, pair->in, pair->in_bytes + 1));
    gpu_check(gpu->ops->pin(gpu, pair->out, pair->out_bytes + 1));
    share(pair, own.in, &servers.in);
    share(pair, own.out, &servers.out);
    if (pair->serves)
        return;
    gpu_check(gpu->ops->pin(gpu, flags, (uint64_t)getpagesize()));
    if (pair->way == FROM_GRAPH) {
        gpu_check(gpu->ops->capture_begin(gpu, stream));
        put_on_stream(pair);
        gpu_check(gpu->ops->capture_end(gpu, stream, &graph));
    }
}

int main(int argc, char **argv)
{
    static const char *const ways[] = { [FROM_HOST] = "host", [FROM_GRAPH] = "graph", NULL };
    static const struct pair_ops ops = { pair_tell,  pair_hear, send_out,
                                         receive_in, upload,    download };
    struct pair pair = pair_parse(argc, argv, ways);
    flags = mmap(NULL, sizeof *flags, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    work_require(flags != MAP_FAILED, "mmap");
    pair_fork(&pair); /* before CUDA starts, which a child cannot inherit */
    open_gpu(&pair);
    return pair_run(&pair, &ops);
}
