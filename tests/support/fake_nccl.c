/* The stand-in GPU's NCCL. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/base/dtype.h"
#include "src/base/error.h"
#include "src/base/interrupt.h"
#include "src/base/util.h"
#include "src/device/nccl.h"

#include "tests/support/fake_gpu.h"
#include "tests/support/fake_stream.h"

enum {
    MAX_RANKS = 8,
    PIPE_BYTES = 4 << 20,
};

enum kind {
    REDUCE_SCATTER,
    ALL_GATHER,
    EXCHANGE,
};

/* From one rank to another, with one piece of a transfer at a time. */
struct pipe {
    _Atomic uint64_t piece_bytes; /* 0 while it is empty */
    uint64_t transfer_bytes;
    enum kind kind;
    char piece[PIPE_BYTES];
};

struct table {
    atomic_int joined;
    struct pipe pipes[MAX_RANKS][MAX_RANKS];
};

/* The descriptor's number may have been used again since. */
struct id {
    ino_t inode;
    char path[64];
};

struct sv_nccl {
    int memfd; /* of the table, in the rank that has made it; or -1 */
    struct table *table;
    int rank, size;
    atomic_bool aborted;
    struct sv_nccl *next;
};

/* Every call is a list of transfers, and ends when the other ranks have received its sends. */
struct call {
    struct sv_nccl *nccl;
    enum kind kind;
    struct sv_operand out; /* this and the next three are of a reduce-scatter */
    enum sv_op op;
    uint64_t elements;
    char *terms; /* by rank, while it runs */
    size_t count;
    struct leg {
        struct sv_nccl_transfer transfer;
        uint64_t done;
    } legs[];
};

static struct sv_nccl *_Atomic closed; /* calls on a stream may outlive their communicator */

static int fake_nccl_open(struct sv_gpu *gpu, struct sv_nccl **nccl_p)
{
    (void)gpu;
    *nccl_p = calloc(1, sizeof(**nccl_p));
    if (*nccl_p == NULL)
        return sv_fail_memory();
    (*nccl_p)->memfd = -1;
    return SV_OK;
}

static int fake_nccl_version(struct sv_nccl *nccl, int *version_p)
{
    (void)nccl;
    *version_p = 21403;
    return SV_OK;
}

static int fake_nccl_make_id(struct sv_nccl *nccl, uint8_t id[SV_NCCL_ID_BYTES])
{
    struct stat file;
    int memfd = nccl->memfd = memfd_create("fake-nccl", MFD_CLOEXEC);
    if (memfd < 0 || ftruncate(memfd, sizeof(struct table)) != 0 || fstat(memfd, &file) != 0)
        abort();
    memset(id, 0, SV_NCCL_ID_BYTES);
    struct id made = { .inode = file.st_ino };
    snprintf(made.path, sizeof(made.path), "/proc/%d/fd/%d", getpid(), memfd);
    memcpy(id, &made, sizeof(made));
    return SV_OK;
}

static int fake_nccl_join(struct sv_nccl *nccl, const uint8_t id[SV_NCCL_ID_BYTES], int rank,
                          int size, uint64_t timeout_ms)
{
    uint64_t deadline_ns = sv_deadline_ns(timeout_ms);
    struct id given;
    struct stat file;
    memcpy(&given, id, sizeof(given));
    int memfd = open(given.path, O_RDWR | O_CLOEXEC);
    if (memfd < 0 || fstat(memfd, &file) != 0 || file.st_ino != given.inode) {
        if (memfd >= 0)
            close(memfd);
        return sv_fail(SV_EDEVICE, "rank 0 is gone");
    }
    nccl->table =
        must(mmap(NULL, sizeof(struct table), PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0));
    close(memfd);
    if (size > MAX_RANKS)
        fake_gpu_abort("its NCCL takes no more than %d ranks", MAX_RANKS);
    nccl->rank = rank;
    nccl->size = size;
    fake_gpu_stall(); /* NCCL loads its kernels */
    nccl->table->joined++;
    while (nccl->table->joined < size) {
        if (sv_now_ns() >= sv_interrupt_pause_ns(deadline_ns) &&
            (sv_now_ns() >= deadline_ns || sv_interrupted()))
            return sv_fail(SV_ETIMEDOUT, "not every rank took part");
        usleep(1000);
    }
    return SV_OK;
}

/* Returns whether the leg is done. Ranks that issue different calls hang, as real ones may. */
static bool advance_leg(const struct call *call, struct leg *leg)
{
    const struct sv_nccl_transfer *transfer = &leg->transfer;
    int own = call->nccl->rank, other = transfer->rank;
    struct pipe *pipe = transfer->is_send ? &call->nccl->table->pipes[own][other]
                                          : &call->nccl->table->pipes[other][own];
    uint64_t bytes = sv_min(transfer->bytes - leg->done, PIPE_BYTES);
    if (bytes == 0)
        return !transfer->is_send || pipe->piece_bytes == 0;
    char *data = call->terms != NULL && !transfer->is_send
                     ? call->terms + (uint64_t)other * transfer->bytes
                     : fake_gpu_bytes(transfer->data);
    if (transfer->is_send && pipe->piece_bytes == 0) {
        memcpy(pipe->piece, data + leg->done, bytes);
        pipe->transfer_bytes = transfer->bytes;
        pipe->kind = call->kind;
        pipe->piece_bytes = bytes;
        leg->done += bytes;
    } else if (!transfer->is_send && pipe->piece_bytes > 0 && pipe->kind == call->kind &&
               pipe->transfer_bytes == transfer->bytes) {
        memcpy(data + leg->done, pipe->piece, bytes);
        pipe->piece_bytes = 0;
        leg->done += bytes;
    }
    return !transfer->is_send && leg->done == transfer->bytes;
}

/* Real NCCL promises no order, so this one takes the terms from the last rank down. */
static void reduce_terms(const struct call *call)
{
    int size = call->nccl->size;
    uint64_t bytes = call->elements * sv_dtype_size(call->out.dtype);
    struct sv_operand in[MAX_RANKS], out = { fake_gpu_bytes(call->out.data), 0, call->out.dtype };
    for (int rank = 0; rank < size; rank++)
        in[size - 1 - rank] =
            (struct sv_operand){ call->terms + (uint64_t)rank * bytes, 0, out.dtype };
    sv_reduce_cpu(sv_isa_best(),
                  &(struct sv_reduction){ .dtype = out.dtype,
                                          .op = call->op == SV_OP_AVG ? SV_OP_SUM : call->op,
                                          .rows = 1,
                                          .run = call->elements,
                                          .in_count = (uint32_t)size,
                                          .out_count = 1,
                                          .in = in,
                                          .out = &out });
}

static bool advance_legs(struct call *call)
{
    bool is_done = true, is_taken[2][MAX_RANKS] = { 0 }; /* by an earlier leg */
    for (struct leg *leg = call->legs; leg < call->legs + call->count; leg++) {
        bool *is_held_up = &is_taken[leg->transfer.is_send][leg->transfer.rank];
        if (*is_held_up || !advance_leg(call, leg))
            is_done = false;
        *is_held_up |= leg->done < leg->transfer.bytes;
    }
    return is_done;
}

static bool run_call(void *argument)
{
    struct call *call = argument;
    if (call->kind == REDUCE_SCATTER && call->terms == NULL)
        call->terms = must(malloc((uint64_t)call->nccl->size * call->legs->transfer.bytes + 1));
    bool is_aborted = call->nccl->aborted;
    if (!is_aborted && !advance_legs(call))
        return false;
    if (!is_aborted && call->kind == REDUCE_SCATTER)
        reduce_terms(call);
    free(call->terms);
    return true;
}

static int fake_nccl_check(struct sv_nccl *nccl)
{
    return nccl->aborted ? sv_fail(SV_EDEVICE, "the NCCL communicator was given up") : SV_OK;
}

static int enqueue(const struct call *head, const struct sv_nccl_transfer *transfers, size_t count,
                   void *stream)
{
    size_t bytes = sizeof(*head) + count * sizeof(struct leg);
    struct call *call = must(memcpy(must(malloc(bytes)), head, sizeof(*head)));
    call->count = count;
    for (size_t i = 0; i < count; i++) {
        if (transfers[i].rank < 0 || transfers[i].rank >= head->nccl->size)
            fake_gpu_abort("NCCL has no rank %d", transfers[i].rank);
        call->legs[i] = (struct leg){ .transfer = transfers[i] };
    }
    fake_gpu_enqueue(stream, run_call, call, bytes);
    free(call);
    return fake_nccl_check(head->nccl);
}

static int fake_nccl_reduce_scatter(struct sv_nccl *nccl, const void *in, void *out, uint64_t count,
                                    enum sv_dtype dtype, enum sv_op op, void *stream)
{
    if (sv_op_is_bitwise(op))
        fake_gpu_abort("NCCL has no %s", sv_op_name(op));
    struct sv_nccl_transfer transfers[2 * MAX_RANKS], *next = transfers;
    uint64_t bytes = count * sv_dtype_size(dtype);
    for (int rank = 0; rank < nccl->size; rank++) {
        *next++ =
            (struct sv_nccl_transfer){ rank, true, (char *)in + (uint64_t)rank * bytes, bytes };
        *next++ = (struct sv_nccl_transfer){ rank, false, NULL, bytes };
    }
    struct call call = {
        .nccl = nccl, .kind = REDUCE_SCATTER, .out = { out, 0, dtype }, .op = op, .elements = count
    };
    return enqueue(&call, transfers, (size_t)(next - transfers), stream);
}

static int fake_nccl_all_gather(struct sv_nccl *nccl, const void *in, void *out, uint64_t bytes,
                                void *stream)
{
    struct sv_nccl_transfer transfers[2 * MAX_RANKS], *next = transfers;
    for (int rank = 0; rank < nccl->size; rank++) {
        *next++ = (struct sv_nccl_transfer){ rank, true, (void *)in, bytes };
        *next++ =
            (struct sv_nccl_transfer){ rank, false, (char *)out + (uint64_t)rank * bytes, bytes };
    }
    return enqueue(&(struct call){ .nccl = nccl, .kind = ALL_GATHER }, transfers,
                   (size_t)(next - transfers), stream);
}

static int fake_nccl_exchange(struct sv_nccl *nccl, const struct sv_nccl_transfer *transfers,
                              size_t count, void *stream)
{
    return enqueue(&(struct call){ .nccl = nccl, .kind = EXCHANGE }, transfers, count, stream);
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
    if (nccl->memfd >= 0)
        close(nccl->memfd);
    nccl->next = atomic_exchange(&closed, nccl);
}

const struct sv_nccl_ops fake_nccl_ops = {
    .open = fake_nccl_open,
    .version = fake_nccl_version,
    .make_id = fake_nccl_make_id,
    .join = fake_nccl_join,
    .reduce_scatter = fake_nccl_reduce_scatter,
    .all_gather = fake_nccl_all_gather,
    .exchange = fake_nccl_exchange,
    .check = fake_nccl_check,
    .abort = fake_nccl_abort,
    .close = fake_nccl_close,
};
