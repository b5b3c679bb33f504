/* Opening, starting and closing a runtime. */
#include <stdlib.h>

#include "src/runtime/internal.h"
#include "src/topo/nic.h"

int sv_runtime_open(const struct sv_settings *settings, struct sv_gpu *gpu,
                    struct sv_runtime **runtime_p)
{
    SV_TRY(sv_calloc(runtime_p, 1));
    struct sv_runtime *runtime = *runtime_p;
    *runtime = (struct sv_runtime){ .settings = settings, .gpu = gpu };
    sv_runtime_count_gpu(runtime, 1);
    return sv_engine_open(&runtime->engine);
}

int sv_runtime_start(struct sv_runtime *runtime, const char *nic)
{
    const struct sv_settings *settings = runtime->settings;
    SV_TRY(sv_engine_start(runtime));
    int status = SV_OK;
    cpu_set_t cores = settings->cores;
    if (settings->cores_near)
        status = sv_cores_near(settings->sysfs, nic,
                               runtime->gpu != NULL ? runtime->gpu->bus_id : NULL, &cores);
    if (status == SV_OK && CPU_COUNT(&cores) > 0 &&
        pthread_setaffinity_np(runtime->engine.thread, sizeof(cores), &cores) != 0)
        status = sv_fail(SV_EINVAL, "this process may run on none of the cores that SHARDVAN_CORES "
                                    "or the option cores asks for");
    if (status == SV_OK || !settings->cores_near)
        return status;
    sv_log(&settings->log, SV_LOG_WARN, "the engine is not pinned: %s", sv_last_error());
    return SV_OK;
}

void sv_runtime_drain(struct sv_runtime *runtime)
{
    if (runtime->fences != NULL)
        sv_runtime_sync_streams(runtime);
    while (sv_reducings_poll(runtime))
        continue;
}

void sv_runtime_close(struct sv_runtime *runtime)
{
    if (runtime == NULL)
        return;
    sv_runtime_stop(runtime);
    sv_assert(runtime->reducings == NULL && runtime->callbacks == NULL);
    sv_streams_close(runtime);
    sv_doorbells_close(runtime);
    sv_reducers_close(runtime->reducers);
    sv_engine_close(&runtime->engine);
    sv_runtime_count_gpu(runtime, -1);
    free(runtime);
}
