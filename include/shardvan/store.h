/* The store: named tensors, sharded over the servers, that workers push and pull. */
#ifndef SHARDVAN_STORE_H
#define SHARDVAN_STORE_H

#include <shardvan/layout.h>
#include <shardvan/node.h>
#include <shardvan/optimizer.h>
#include <shardvan/task.h>

SV_BEGIN_DECLS

struct sv_set;
struct sv_tensor;

#define SV_MAX_NAME_BYTES 1024
#define SV_MAX_KEEP 1024
#define SV_MAX_ITEMS (1 << 24)
#define SV_MAX_TENSOR_BYTES (UINT64_C(1) << 44)

/* Start from SV_TENSOR_OPTS_INIT. Arrays are copied. */
struct sv_tensor_opts {
    size_t size; /* sizeof this struct as the caller compiled it */
    enum sv_dtype dtype;
    int axes;              /* 0, for a scalar, to SV_MAX_AXES */
    const uint64_t *shape; /* row-major */
    int keep;              /* versions that servers store; with 0 only push_pull gives results */
    int writer_count;
    const int *writers; /* the workers that push, in any order; NULL means all */
    struct sv_set *set; /* NULL for none. A set decides keep and the writers */
    /* NULL for none. With an optimizer, dtype is float32, float16 or bfloat16. */
    const struct sv_optimizer *optimizer;
};
#define SV_TENSOR_OPTS_INIT                                                                        \
    {                                                                                              \
        SV_FIELD(size, sizeof(struct sv_tensor_opts)), SV_FIELD(dtype, SV_FLOAT32),                \
            SV_FIELD(axes, 0), SV_FIELD(shape, NULL), SV_FIELD(keep, 2),                           \
            SV_FIELD(writer_count, 0), SV_FIELD(writers, NULL), SV_FIELD(set, NULL),               \
            SV_FIELD(optimizer, NULL)                                                              \
    }

/* Open a tensor by its UTF-8 name. The first worker to open it defines it; it waits for no other.
 * With NULL for opts, wait until another worker has defined it. An attached worker defines nothing:
 * if it comes first, its handle works once the job has opened the name with the same options.
 * Ownership: the handle lives until it is deleted or the node closes. Opening a name again gives
 *            the same handle.
 * Returns:   SV_EMISMATCH, showing both sides, if the name is known with other options. */
int sv_tensor_open(struct sv_node *node, const char *name, const struct sv_tensor_opts *opts,
                   struct sv_tensor **tensor_p);

/* Delete a tensor, with its versions and its optimizer's state. Every worker of the job calls this,
 * and none waits for another. The name is free at once for the caller, and the others can use the
 * tensor until they have called it too. An attached worker gives up only its own handle.
 * It first waits for this worker's tasks on the tensor and for a save or load. Tasks that cannot
 * end without a later push of this worker's, or that outlast the timeout, fail.
 * Ownership:  SV_OK frees the handle and those of its state. After an error, call it again.
 * Completion: the last worker's call returns when the servers have freed its memory. From then on,
 *             calls on an attached worker's handle fail with SV_EINVAL.
 * Threads:    other threads that may use the handle meanwhile need a reference. */
int sv_tensor_delete(struct sv_tensor *tensor);

/* Take and drop a reference. While one is held, the handle outlives the tensor's deletion, though
 * not the node: calls on it fail with SV_EINVAL, and deleting it again does nothing. */
void sv_tensor_ref(struct sv_tensor *tensor);
void sv_tensor_unref(struct sv_tensor *tensor);

/* The name that it was opened by. The text lives as long as the handle. */
const char *sv_tensor_name(const struct sv_tensor *tensor);

/* Fill in the options that define the tensor. Set size before the call. Their arrays live as long
 * as the handle. */
int sv_tensor_describe(const struct sv_tensor *tensor, struct sv_tensor_opts *opts);

/* The size of the whole tensor, in its own dtype. */
uint64_t sv_tensor_bytes(const struct sv_tensor *tensor);

enum sv_action {
    SV_PUSH = 1,      /* contribute to the tensor's next round */
    SV_PULL = 2,      /* read a stored version */
    SV_PUSH_PULL = 3, /* contribute, and receive that round's result */
    SV_ASSIGN = 4,    /* a push that sets the value, where SV_PUSH would step an optimizer */
};

/* Versions count a tensor's rounds from 1; a round that fails leaves its number unused. */
#define SV_VERSION_DEFAULT 0         /* this worker's last push; if it has none, the newest */
#define SV_VERSION_NEWEST UINT64_MAX /* the newest committed, waiting for the first if need be */

/* One tensor of a call. Start from SV_ITEM_INIT. in and out are apart, or are the same
 * elements of the tensor at the same addresses. A writer that holds nothing still pushes. */
struct sv_item {
    size_t size; /* sizeof this struct as the caller compiled it */
    struct sv_tensor *tensor;
    enum sv_action action;
    enum sv_op op;         /* an in_layout brings its own op; SV_ASSIGN without one copies */
    enum sv_memory memory; /* of both buffers */
    const void *in;
    uint64_t in_bytes;
    void *out;
    uint64_t out_bytes;
    uint64_t version; /* the version that SV_PULL reads; it waits for a future one */
    const struct sv_layout *in_layout;  /* the same for all writers; NULL: each has a whole term */
    const struct sv_layout *out_layout; /* NULL: the whole tensor */
    /* Each an sv_dtype, or SV_UNSET. float32, float16 and bfloat16 convert to each other. */
    int in_dtype, out_dtype; /* of the buffers; by default the tensor's */
    int wire_dtype;          /* what the input is rounded to before it is sent */
    int reserved;            /* never read, since programs of earlier releases leave it unset */
    int ordered;             /* not 0: the writers promise one order; see sv_post */
    int reserved_2;          /* never read */
};
#define SV_ITEM_INIT                                                                               \
    {                                                                                              \
        SV_FIELD(size, sizeof(struct sv_item)), SV_FIELD(tensor, NULL),                            \
            SV_FIELD(action, SV_PUSH_PULL), SV_FIELD(op, SV_OP_SUM),                               \
            SV_FIELD(memory, SV_MEMORY_HOST), SV_FIELD(in, NULL), SV_FIELD(in_bytes, 0),           \
            SV_FIELD(out, NULL), SV_FIELD(out_bytes, 0), SV_FIELD(version, SV_VERSION_DEFAULT),    \
            SV_FIELD(in_layout, NULL), SV_FIELD(out_layout, NULL), SV_FIELD(in_dtype, SV_UNSET),   \
            SV_FIELD(out_dtype, SV_UNSET), SV_FIELD(wire_dtype, SV_UNSET), SV_FIELD(reserved, 0),  \
            SV_FIELD(ordered, 0), SV_FIELD(reserved_2, 0)                                          \
    }

/* Start pushing and pulling any number of tensors as one task. A push is collective: a writer's
 * n-th push of a tensor meets the n-th of every other writer, however each orders its tensors or
 * groups them into calls. GPU buffers are used after the work now on stream, a cudaStream_t.
 *
 * A push_pull of a tensor with keep 0 may be `ordered`. Tensors with the same writers then have one
 * order: each writer's n-th ordered item among them is the same tensor, with the same layouts and
 * types; a breach is SV_EMISMATCH. Where all the writers have GPUs, all give GPU memory to
 * such an item, in a call with no other kind of item. It is then enqueued whole, can be captured in
 * a graph, and fails, as a group's collective on GPU memory is and does (group.h). It is no round
 * of the tensor's. On host memory, or with a writer that has no GPU, `ordered` changes nothing.
 * Ownership:  items are copied; their buffers are borrowed until the task ends.
 * Completion: every output is filled, and every stored push has committed on all servers.
 * Returns:    SV_OK and a task; or an error, and nothing has been started. */
int sv_post(struct sv_node *node, const struct sv_item *items, size_t count, void *stream,
            struct sv_task **task_p);

/* sv_post for one tensor in host memory, with SV_OP_SUM and SV_VERSION_DEFAULT. */
int sv_push(struct sv_tensor *tensor, const void *in, uint64_t bytes, struct sv_task **task_p);
int sv_assign(struct sv_tensor *tensor, const void *in, uint64_t bytes, struct sv_task **task_p);
int sv_pull(struct sv_tensor *tensor, void *out, uint64_t bytes, struct sv_task **task_p);
int sv_push_pull(struct sv_tensor *tensor, const void *in, void *out, uint64_t bytes,
                 struct sv_task **task_p);

/* The version that item number index wrote or read; 0 unless the task has succeeded, and for an
 * ordered item of GPU memory. */
uint64_t sv_task_version(struct sv_task *task, size_t index);

SV_END_DECLS

#endif
