/* Between the stand-in GPU's files: the ops on streams, graphs and events, and its NCCL. */
#ifndef SV_TESTS_SUPPORT_FAKE_STREAM_H
#define SV_TESTS_SUPPORT_FAKE_STREAM_H

#include <stdlib.h>
#include <sys/mman.h>

#include "src/device/nccl.h"

static inline void *must(void *pointer)
{
    if (pointer == NULL || pointer == MAP_FAILED)
        abort();
    return pointer;
}

/* For what a real GPU would refuse or fault on. */
_Noreturn void fake_gpu_abort(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Wait while another thread is in fake_gpu_stall. */
void fake_gpu_await_driver(void);

/* From now on the stream advances by itself. If it captures, those that replay the graph will. */
void fake_stream_set_going(void *stream);

int fake_stream_open(struct sv_gpu *gpu, void **stream_p);
void fake_stream_close(struct sv_gpu *gpu, void *stream);
int fake_stream_sync(struct sv_gpu *gpu, void *stream);
int fake_stream_captures(struct sv_gpu *gpu, void *stream, bool *captures_p);
int fake_stream_wait_event(struct sv_gpu *gpu, void *stream, void *event);
int fake_sync(struct sv_gpu *gpu);

int fake_capture_begin(struct sv_gpu *gpu, void *stream);
int fake_capture_end(struct sv_gpu *gpu, void *stream, void **graph_p);
int fake_graph_launch(struct sv_gpu *gpu, void *graph, void *stream);
void fake_graph_close(struct sv_gpu *gpu, void *graph);
int fake_capture_id(struct sv_gpu *gpu, void *stream, uint64_t *id_p);
int fake_capture_wait(struct sv_gpu *gpu, void *stream, void *event);
int fake_capture_record(struct sv_gpu *gpu, void *event, void *stream, void **node_p);

int fake_event_open(struct sv_gpu *gpu, void **event_p);
void fake_event_close(struct sv_gpu *gpu, void *event);
int fake_event_record(struct sv_gpu *gpu, void *event, void *stream);
int fake_event_test(struct sv_gpu *gpu, void *event);

extern const struct sv_nccl_ops fake_nccl_ops;

#endif
