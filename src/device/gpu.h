/* One GPU, behind a table of ops that also has its kernels and its collective library. CUDA is the
 * only backend; tests put in a stand-in.
 *
 * Every op runs on this GPU and restores the caller's current one. An op that fails returns
 * SV_EDEVICE or SV_ENOMEM, naming the call. Streams and events are the backend's own handles. */
#ifndef SV_DEVICE_GPU_H
#define SV_DEVICE_GPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "src/kernels/copy_list.h"
#include "src/kernels/program.h"

#define SV_GPU_BUS_ID_BYTES 32
#define SV_GPU_UUID_BYTES 16
#define SV_GPU_IPC_BYTES 64

struct sv_gpu {
    const struct sv_gpu_ops *ops;
    int index;
    char bus_id[SV_GPU_BUS_ID_BYTES]; /* domain:bus:device.function, as sysfs spells it */
    uint8_t uuid[SV_GPU_UUID_BYTES];  /* no other GPU has it, on any host */
    bool has_one_queue;               /* all of the process's streams share one hardware queue */
};

/* The allocation that an address lies in. Each mapping within a reserved range counts as one. */
struct sv_gpu_allocation {
    int gpu; /* -1 for host memory, and then the rest is 0 */
    char *base;
    uint64_t bytes;
    uint64_t id;     /* never the same for two allocations of a process, even at one address */
    bool is_managed; /* CUDA moves its pages between the GPU and the host */
};

struct sv_gpu_ops {
    int (*open)(int index, struct sv_gpu **gpu_p); /* see sv_gpu_open */
    void (*close)(struct sv_gpu *gpu);

    int (*alloc)(struct sv_gpu *gpu, uint64_t bytes, void **data_p);
    void (*free)(struct sv_gpu *gpu, void *data);
    int (*locate)(struct sv_gpu *gpu, const void *data, struct sv_gpu_allocation *allocation);

    /* Lock host pages for asynchronous copies and for stream_wait_flag. */
    int (*pin)(struct sv_gpu *gpu, void *data, uint64_t bytes);
    void (*unpin)(struct sv_gpu *gpu, void *data);

    /* A whole allocation, for another process. Some kinds of memory have no handle. */
    int (*ipc_export)(struct sv_gpu *gpu, void *base, uint8_t handle[SV_GPU_IPC_BYTES]);
    int (*ipc_open)(struct sv_gpu *gpu, const uint8_t handle[SV_GPU_IPC_BYTES], void **base_p);
    void (*ipc_close)(struct sv_gpu *gpu, void *base);

    /* The same for memory that was mapped in steps, each of which is an allocation. A step gives a
     * descriptor, which the caller closes, if whoever made it has allowed that. Another process
     * opens a range of addresses, and maps the descriptors side by side from its start. Closing
     * may wait for the whole GPU but need not, so no work may still use the range. */
    int (*step_export)(struct sv_gpu *gpu, void *base, int *fd_p);
    int (*range_open)(struct sv_gpu *gpu, uint64_t bytes, void **base_p);
    int (*range_map)(struct sv_gpu *gpu, void *at, uint64_t bytes, int fd);
    void (*range_close)(struct sv_gpu *gpu, void *base, uint64_t mapped_bytes, uint64_t bytes);

    /* For a NIC: a dma-buf of a page-aligned range, which the caller closes. */
    int (*dmabuf_export)(struct sv_gpu *gpu, void *data, uint64_t bytes, int *fd_p);
    /* Make a NIC's finished writes visible to later GPU work, if this GPU needs telling. */
    int (*flush_nic_writes)(struct sv_gpu *gpu);

    /* Non-blocking and of the highest priority, so that the caller's work does not hold it up. */
    int (*stream_open)(struct sv_gpu *gpu, void **stream_p);
    void (*stream_close)(struct sv_gpu *gpu, void *stream);
    int (*stream_sync)(struct sv_gpu *gpu, void *stream);
    /* Hold the stream, with no kernel, until the pinned *flag has reached value (cyclically). */
    int (*stream_wait_flag)(struct sv_gpu *gpu, void *stream, uint32_t *flag, uint32_t value);
    /* The same until the pinned *word has one of these bits. This and the next can be captured. */
    int (*stream_wait_bits)(struct sv_gpu *gpu, void *stream, uint64_t *word, uint64_t bits);
    /* Store to the pinned *flag, with no kernel, once the stream's earlier writes can be seen. */
    int (*stream_set_flag)(struct sv_gpu *gpu, void *stream, uint32_t *flag, uint32_t value);
    int (*stream_captures)(struct sv_gpu *gpu, void *stream, bool *captures_p);
    /* Have later work follow the event's last record. One that was captured brings the stream into
     * that capture. */
    int (*stream_wait_event)(struct sv_gpu *gpu, void *stream, void *event);
    int (*copy)(struct sv_gpu *gpu, void *stream, const struct sv_gpu_copy *copy);
    int (*zero)(struct sv_gpu *gpu, void *stream, void *data, uint64_t bytes); /* GPU memory */
    int (*sync)(struct sv_gpu *gpu); /* every stream of the process */

    /* Record a stream's work in place of running it, and replay that. */
    int (*capture_begin)(struct sv_gpu *gpu, void *stream);
    int (*capture_end)(struct sv_gpu *gpu, void *stream, void **graph_p);
    int (*graph_launch)(struct sv_gpu *gpu, void *graph, void *stream);
    void (*graph_close)(struct sv_gpu *gpu, void *graph);
    /* For a stream that is being captured: a number that no other capture has; and a wait for an
     * event or a record of it that each replay makes, as if it were enqueued at the launch.
     * Nothing follows the record, which would cost each kernel 4 us. *node_p starts as NULL in a
     * capture, and a later record with it takes the place of the earlier. */
    int (*capture_id)(struct sv_gpu *gpu, void *stream, uint64_t *id_p);
    int (*capture_wait)(struct sv_gpu *gpu, void *stream, void *event);
    int (*capture_record)(struct sv_gpu *gpu, void *event, void *stream, void **node_p);

    int (*event_open)(struct sv_gpu *gpu, void **event_p);
    void (*event_close)(struct sv_gpu *gpu, void *event);
    int (*event_record)(struct sv_gpu *gpu, void *event, void *stream);
    /* SV_EAGAIN, without touching the last error, until the work before the record is done. */
    int (*event_test)(struct sv_gpu *gpu, void *event);

    /* Load the kernels of the next three now, since later that could block on a parked stream. */
    int (*load_kernels)(struct sv_gpu *gpu);
    /* Put a reduction on a stream. Its operands are in memory that the GPU can address; any number
     * of them is allowed, and the arrays may be reused on return. */
    int (*reduce)(struct sv_gpu *gpu, void *stream, const struct sv_reduction *reduction);
    /* Launch kernels, which may be captured, that make the copies that the list holds when they
     * run. The list is pinned and aligned to 256. It is first fetched to `room`, GPU memory of its
     * size, because thread blocks that read one place across PCIe take 1.5 us each, in turn.
     * usual_bytes, about the sum of the copies, sizes the grid. */
    int (*copy_list)(struct sv_gpu *gpu, void *stream, const struct sv_copy_list *list, void *room,
                     uint64_t usual_bytes);
    /* One launch, which may be captured. It changes the fields that are the launcher's. */
    int (*run_program)(struct sv_gpu *gpu, void *stream, struct sv_program *program);

    const struct sv_nccl_ops *nccl; /* NULL in a build without NCCL */
};

/* The table that opens GPUs: sv_cuda_ops, or NULL in a build without CUDA. A test may replace it
 * before it opens any. */
extern const struct sv_gpu_ops *sv_gpu_backend;
extern const struct sv_gpu_ops sv_cuda_ops;

/* Reads the bus id of GPU index, whichever GPU is current, and creates no context yet.
 * Returns: SV_ENODEV if the build has no CUDA, the machine no driver, or there is no such GPU. */
int sv_gpu_open(int index, struct sv_gpu **gpu_p);

#endif
