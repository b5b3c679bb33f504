/* The launcher: a thread that makes the fences' CUDA calls while a graph may replay.
 *
 * The program may launch a graph that waits for the engine, and then free memory. That holds up the
 * CUDA calls of other threads until the replay has ended, so the engine must not be in one. */
#include <stdlib.h>

#include "src/base/thread.h"
#include "src/runtime/internal.h"

/* It launches its work and records the event after it, if it has yet to. Then it tests the event.
 */
struct sv_errand {
    void *stream, *event;
    bool has_launched;
    bool is_queued;
    bool is_orphan; /* the launcher frees it */
    int status;
    const struct sv_error *error;
    struct sv_errand *prev, *next;

    struct sv_gpu_work work; /* it points to what follows */
    struct sv_reduction reduction;
    struct sv_stepping stepping;
    struct sv_buffer copies, operands;
};

int sv_gpu_work_enqueue(struct sv_gpu *gpu, void *stream, const struct sv_gpu_work *work,
                        void **event_p)
{
    int status = work->enqueue != NULL ? work->enqueue(work->argument) : SV_OK;
    for (size_t i = 0; i < work->copy_count && status == SV_OK; i++)
        status = gpu->ops->copy(gpu, stream, &work->copies[i]);
    if (status == SV_OK && work->reduction != NULL)
        status = gpu->ops->reduce(gpu, stream, work->reduction);
    if (status == SV_OK && *event_p == NULL)
        status = gpu->ops->event_open(gpu, event_p);
    if (status == SV_OK)
        status = gpu->ops->event_record(gpu, *event_p, stream);
    if (status == SV_OK || (work->copy_count == 0 && work->reduction == NULL))
        return status;
    const struct sv_error *error = sv_error_caught();
    gpu->ops->stream_sync(gpu, stream); /* part of it may be under way */
    return sv_fail_with(error);
}

static void errand_free(struct sv_errand *errand)
{
    sv_buffer_free(&errand->copies);
    sv_buffer_free(&errand->operands);
    sv_error_free(errand->error);
    free(errand);
}

static void run_errand(struct sv_gpu *gpu, struct sv_errand *errand)
{
    int status = errand->has_launched
                     ? SV_OK
                     : sv_gpu_work_enqueue(gpu, errand->stream, &errand->work, &errand->event);
    errand->has_launched = true;
    errand->status = status == SV_OK ? gpu->ops->event_test(gpu, errand->event) : status;
    if (errand->status != SV_EAGAIN)
        sv_error_keep(&errand->error, sv_error_of(errand->status));
}

static void *run_launcher(void *argument)
{
    struct sv_runtime *runtime = argument;
    struct sv_launcher *launcher = &runtime->launcher;
    SV_MUTEX_GUARD(&launcher->mutex);
    while (!launcher->ending || launcher->queue != NULL) {
        struct sv_errand *errand = launcher->queue;
        if (errand == NULL) {
            pthread_cond_wait(&launcher->changed, &launcher->mutex);
            continue;
        }
        pthread_mutex_unlock(&launcher->mutex);
        run_errand(runtime->gpu, errand);
        pthread_mutex_lock(&launcher->mutex);
        DL_DELETE(launcher->queue, errand);
        errand->is_queued = false;
        if (errand->is_orphan) {
            runtime->gpu->ops->event_close(runtime->gpu, errand->event);
            errand_free(errand);
        }
        pthread_cond_broadcast(&launcher->changed);
    }
    return NULL;
}

bool sv_launcher_is_idle(struct sv_runtime *runtime)
{
    struct sv_launcher *launcher = &runtime->launcher;
    if (!launcher->running)
        return true;
    SV_MUTEX_GUARD(&launcher->mutex);
    return launcher->queue == NULL;
}

/* The mutex is held. */
static void enqueue(struct sv_launcher *launcher, struct sv_errand *errand)
{
    errand->is_queued = true;
    DL_APPEND(launcher->queue, errand);
    pthread_cond_broadcast(&launcher->changed);
}

static int keep_work(struct sv_errand *errand, const struct sv_gpu_work *work)
{
    const struct sv_reduction *reduction = work->reduction;
    if (work->copy_count > 0)
        SV_TRY(sv_buffer_append(&errand->copies, work->copies,
                                work->copy_count * sizeof(*work->copies)));
    errand->work = *work;
    errand->work.copies = (const void *)sv_buffer_data(&errand->copies);
    if (reduction == NULL)
        return SV_OK;
    SV_TRY(sv_buffer_append(&errand->operands, reduction->in,
                            reduction->in_count * sizeof(*reduction->in)));
    if (reduction->out_count > 0)
        SV_TRY(sv_buffer_append(&errand->operands, reduction->out,
                                reduction->out_count * sizeof(*reduction->out)));
    errand->reduction = *reduction;
    errand->reduction.in = (const void *)sv_buffer_data(&errand->operands);
    errand->reduction.out = errand->reduction.in + reduction->in_count;
    if (reduction->stepping != NULL) {
        errand->stepping = *reduction->stepping;
        errand->reduction.stepping = &errand->stepping;
    }
    errand->work.reduction = &errand->reduction;
    return SV_OK;
}

int sv_errand_start(struct sv_runtime *runtime, struct sv_fence *fence,
                    const struct sv_gpu_work *work)
{
    struct sv_launcher *launcher = &runtime->launcher;
    if (!launcher->running)
        SV_TRY(sv_thread_start(&launcher->thread, "sv-launcher", run_launcher, runtime));
    launcher->running = true;
    struct sv_errand *errand;
    SV_TRY(sv_calloc(&errand, 1));
    *errand = (struct sv_errand){ .stream = fence->stream,
                                  .event = fence->event,
                                  .has_launched = work == NULL };
    int status = work != NULL ? keep_work(errand, work) : SV_OK;
    if (status != SV_OK) {
        errand_free(errand);
        return status;
    }
    fence->event = NULL;
    fence->errand = errand;
    SV_MUTEX_GUARD(&launcher->mutex);
    enqueue(launcher, errand);
    return SV_OK;
}

int sv_errand_test(struct sv_runtime *runtime, struct sv_fence *fence)
{
    struct sv_errand *errand = fence->errand;
    SV_MUTEX_GUARD(&runtime->launcher.mutex);
    if (errand->is_queued)
        return SV_EAGAIN;
    if (errand->status != SV_EAGAIN)
        return sv_fail_with(errand->error);
    enqueue(&runtime->launcher, errand);
    return SV_EAGAIN;
}

void sv_errand_end(struct sv_runtime *runtime, struct sv_fence *fence)
{
    struct sv_errand *errand = fence->errand;
    fence->errand = NULL;
    SV_MUTEX_GUARD(&runtime->launcher.mutex);
    errand->is_orphan = errand->is_queued;
    if (errand->is_orphan)
        return;
    fence->event = errand->event;
    errand_free(errand);
}

void sv_launcher_flush(struct sv_runtime *runtime)
{
    struct sv_launcher *launcher = &runtime->launcher;
    if (!launcher->running)
        return;
    SV_MUTEX_GUARD(&launcher->mutex);
    while (launcher->queue != NULL)
        pthread_cond_wait(&launcher->changed, &launcher->mutex);
}

void sv_launcher_stop(struct sv_runtime *runtime)
{
    struct sv_launcher *launcher = &runtime->launcher;
    if (!launcher->running)
        return;
    pthread_mutex_lock(&launcher->mutex);
    launcher->ending = true;
    pthread_cond_broadcast(&launcher->changed);
    pthread_mutex_unlock(&launcher->mutex);
    pthread_join(launcher->thread, NULL);
    launcher->running = launcher->ending = false;
}
