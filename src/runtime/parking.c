/* Which streams are parked, and which runtimes of the process could be held up by them. */
#include "src/runtime/internal.h"

void sv_parked_set(struct sv_runtime *runtime, enum sv_parked *state, enum sv_parked parked)
{
    static const char *const names[] = { "free", "maybe parked", "parked" };
    if (*state == parked)
        return;
    sv_debug(&runtime->settings->log, "streams at doorbell %p: %s", (void *)state, names[parked]);
    runtime->parked[*state] -= *state != SV_PARKED_NO;
    runtime->parked[parked] += parked != SV_PARKED_NO;
    sv_assert(runtime->parked[*state] >= 0);
    *state = parked;
}

/* Of this process's runtimes: those that have a GPU, the workers' among them, and the servers' that
 * have launched work. */
static atomic_int gpu_runtimes, gpu_workers, launching_servers;

void sv_runtime_count_gpu(const struct sv_runtime *runtime, int change)
{
    gpu_runtimes += runtime->gpu != NULL ? change : 0;
    gpu_workers += runtime->gpu != NULL && runtime->settings->role == SV_ROLE_WORKER ? change : 0;
    launching_servers += runtime->serves_on_gpu ? change : 0;
}

void sv_runtime_note_launch(struct sv_runtime *runtime)
{
    if (runtime->serves_on_gpu || runtime->settings->role != SV_ROLE_SERVER)
        return;
    runtime->serves_on_gpu = true;
    launching_servers++;
}

void sv_runtime_note_idle_server(struct sv_runtime *runtime)
{
    launching_servers -= runtime->serves_on_gpu;
    runtime->serves_on_gpu = false;
}

bool sv_process_has_one_gpu_member(void)
{
    return gpu_runtimes == 1;
}

bool sv_process_has_several_gpu_workers(void)
{
    return gpu_workers > 1;
}

bool sv_process_serves_on_gpu(void)
{
    return launching_servers > 0;
}

enum sv_parked sv_runtime_parked(const struct sv_runtime *runtime)
{
    if (runtime->parked[SV_PARKED_YES] > 0)
        return SV_PARKED_YES;
    return runtime->parked[SV_PARKED_MAYBE] > 0 ? SV_PARKED_MAYBE : SV_PARKED_NO;
}

void sv_runtime_count_gpu_demand(struct sv_runtime *runtime, int change)
{
    runtime->gpu_demands += change;
    sv_assert(runtime->gpu_demands >= 0);
}

bool sv_runtime_has_gpu_demand(const struct sv_runtime *runtime)
{
    return runtime->gpu_demands > 0;
}

static bool is_unparked(void *runtime)
{
    return sv_runtime_parked(runtime) != SV_PARKED_YES;
}

int sv_runtime_await_streams(struct sv_runtime *runtime)
{
    if (is_unparked(runtime))
        return SV_OK;
    sv_runtime_count_gpu_demand(runtime, 1);
    sv_runtime_wait(runtime, is_unparked, runtime, sv_deadline_ns(runtime->settings->timeout_ms));
    sv_runtime_count_gpu_demand(runtime, -1);
    if (is_unparked(runtime))
        return SV_OK;
    return sv_fail(SV_ETIMEDOUT, "a stream still waits for an earlier task or channel call of this "
                                 "node, which work on GPU memory has to follow");
}
