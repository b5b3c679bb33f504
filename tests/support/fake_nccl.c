/* The stand-in GPU's NCCL. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/base/error.h"
#include "src/base/interrupt.h"
#include "src/base/util.h"
#include "src/device/nccl.h"

#include "tests/support/fake_gpu.h"
#include "tests/support/fake_stream.h"

enum {
    MAX_RANKS = 4,
};

/* Every rank puts its input on the table, waits for the others', and takes what it needs. */
struct table {
    _Atomic uint64_t put[MAX_RANKS], taken[MAX_RANKS];
    uint64_t in_bytes[MAX_RANKS];
    _Alignas(64) char inputs[MAX_RANKS][48 * SV_MIB];
};

struct sv_nccl {
    struct table *table;
    int rank, size;
    uint64_t calls;
    atomic_bool aborted;
    struct sv_nccl *next;
};

struct call {
    struct sv_nccl *nccl;
    uint64_t number, in_bytes, count;
    const void *in;
    void *out;
    enum sv_dtype dtype;
    enum sv_op op;
    bool gathers;
};

static struct sv_nccl *_Atomic closed; /* calls on a stream may outlive their communicator */

static int fake_nccl_open(struct sv_gpu *gpu, struct sv_nccl **nccl_p)
{
    (void)gpu;
    *nccl_p = calloc(1, sizeof(**nccl_p));
    return *nccl_p != NULL ? SV_OK : sv_fail_memory();
}

static int fake_nccl_version(struct sv_nccl *nccl, int *version_p)
{
    (void)nccl;
    *version_p = 21403;
    return SV_OK;
}

static int fake_nccl_make_id(struct sv_nccl *nccl, uint8_t id[SV_NCCL_ID_BYTES])
{
    (void)nccl;
    int memfd = memfd_create("fake-nccl", MFD_CLOEXEC);
    if (memfd < 0 || ftruncate(memfd, sizeof(struct table)) != 0)
        abort();
    memset(id, 0, SV_NCCL_ID_BYTES);
    snprintf((char *)id, SV_NCCL_ID_BYTES, "/proc/%d/fd/%d", getpid(), memfd);
    return SV_OK;
}

static bool all_reached(const struct sv_nccl *nccl, _Atomic uint64_t *marks, uint64_t number)
{
    for (int rank = 0; rank < nccl->size; rank++)
        if (marks[rank] < number)
            return false;
    return true;
}

static int fake_nccl_join(struct sv_nccl *nccl, const uint8_t id[SV_NCCL_ID_BYTES], int rank,
                          int size, uint64_t timeout_ms)
{
    uint64_t deadline_ns = sv_deadline_ns(timeout_ms);
    int memfd = open((const char *)id, O_RDWR | O_CLOEXEC);
    nccl->table = mmap(NULL, sizeof(struct table), PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
    if (nccl->table == MAP_FAILED || size > MAX_RANKS)
        abort();
    close(memfd);
    nccl->rank = rank;
    nccl->size = size;
    nccl->table->taken[rank] = nccl->calls = 1;
    while (!all_reached(nccl, nccl->table->taken, 1)) {
        if (sv_now_ns() >= sv_interrupt_pause_ns(deadline_ns) &&
            (sv_now_ns() >= deadline_ns || sv_interrupted()))
            return sv_fail(SV_ETIMEDOUT, "not every rank took part");
        usleep(1000);
    }
    fake_gpu_stall(); /* NCCL loads its kernels */
    return SV_OK;
}

static void take_inputs(const struct call *call)
{
    const struct sv_nccl *nccl = call->nccl;
    struct table *table = nccl->table;
    struct sv_operand in[MAX_RANKS], out = { fake_gpu_bytes(call->out), 0, call->dtype };
    for (int rank = 0; rank < nccl->size; rank++) {
        if (table->in_bytes[rank] != call->in_bytes)
            abort(); /* the ranks issued different calls */
        if (call->gathers)
            memcpy((char *)out.data + (uint64_t)rank * call->in_bytes, table->inputs[rank],
                   call->in_bytes);
        uint64_t offset = (uint64_t)nccl->rank * call->count * sv_dtype_size(call->dtype);
        in[rank] = (struct sv_operand){ table->inputs[rank] + offset, 0, call->dtype };
    }
    if (!call->gathers)
        sv_reduce_cpu(sv_isa_best(),
                      &(struct sv_reduction){ .dtype = call->dtype,
                                              .op = call->op == SV_OP_AVG ? SV_OP_SUM : call->op,
                                              .rows = 1,
                                              .run = call->count,
                                              .in_count = (uint32_t)nccl->size,
                                              .out_count = 1,
                                              .in = in,
                                              .out = &out });
}

static bool run_call(void *argument)
{
    const struct call *call = argument;
    const struct sv_nccl *nccl = call->nccl;
    struct table *table = nccl->table;
    if (nccl->aborted)
        return true;
    if (table->put[nccl->rank] < call->number) {
        if (!all_reached(nccl, table->taken, call->number - 1))
            return false;
        memcpy(table->inputs[nccl->rank], fake_gpu_bytes(call->in), call->in_bytes);
        table->in_bytes[nccl->rank] = call->in_bytes;
        table->put[nccl->rank] = call->number;
    }
    if (!all_reached(nccl, table->put, call->number))
        return false;
    take_inputs(call);
    table->taken[nccl->rank] = call->number;
    return true;
}

static int fake_nccl_check(struct sv_nccl *nccl)
{
    return nccl->aborted ? sv_fail(SV_EDEVICE, "the NCCL communicator was given up") : SV_OK;
}

static int fake_nccl_reduce_scatter(struct sv_nccl *nccl, const void *in, void *out, uint64_t count,
                                    enum sv_dtype dtype, enum sv_op op, void *stream)
{
    struct call call = { .nccl = nccl,
                         .number = ++nccl->calls,
                         .in_bytes = count * (uint64_t)nccl->size * sv_dtype_size(dtype),
                         .count = count,
                         .in = in,
                         .out = out,
                         .dtype = dtype,
                         .op = op };
    fake_gpu_enqueue(stream, run_call, &call, sizeof(call));
    return fake_nccl_check(nccl);
}

static int fake_nccl_all_gather(struct sv_nccl *nccl, const void *in, void *out, uint64_t bytes,
                                void *stream)
{
    struct call call = { .nccl = nccl,
                         .number = ++nccl->calls,
                         .in_bytes = bytes,
                         .in = in,
                         .out = out,
                         .gathers = true };
    fake_gpu_enqueue(stream, run_call, &call, sizeof(call));
    return fake_nccl_check(nccl);
}

/* As NCCL does, it ends its own kernels first, and then frees. */
static void fake_nccl_abort(struct sv_nccl *nccl)
{
    if (!atomic_exchange(&nccl->aborted, true) && nccl->table != NULL)
        fake_gpu_stall();
}

static void fake_nccl_close(struct sv_nccl *nccl)
{
    if (nccl == NULL)
        return;
    fake_nccl_abort(nccl);
    nccl->next = atomic_exchange(&closed, nccl);
}

const struct sv_nccl_ops fake_nccl_ops = {
    .open = fake_nccl_open,
    .version = fake_nccl_version,
    .make_id = fake_nccl_make_id,
    .join = fake_nccl_join,
    .reduce_scatter = fake_nccl_reduce_scatter,
    .all_gather = fake_nccl_all_gather,
    .check = fake_nccl_check,
    .abort = fake_nccl_abort,
    .close = fake_nccl_close,
};
