/* A trial of one van: a job of two new processes, in which a worker has a server echo its bytes. */
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/doctor/child.h"
#include "cli/doctor/doctor.h"
#include "cli/doctor/link.h"
#include "src/base/util.h"

#define TRIAL_MIB 1

enum {
    WORKER,
    SERVER,
};

/* Whatever job the doctor was started in is not the trial's. */
static void forget_job(void)
{
    static const char *const names[] = { "SHARDVAN_ATTACH", "SHARDVAN_EMBED", "SHARDVAN_GPU",
                                         "SHARDVAN_ROLE" };
    for (size_t i = 0; i < SV_COUNT_OF(names); i++)
        unsetenv(names[i]);
}

static int serve(void *argument, int fd)
{
    struct sv_node_opts *opts = argument;
    struct sv_scheduler *scheduler;
    struct sv_server *server;
    forget_job();
    opts->scheduler = "127.0.0.1:0";
    int rc = sv_scheduler_open(opts, &scheduler);
    if (rc != SV_OK)
        return rc;
    opts->scheduler = sv_scheduler_address(scheduler);
    rc = sv_child_tell(fd, opts->scheduler, strlen(opts->scheduler) + 1);
    return rc == SV_OK ? sv_server_open(opts, &server) : rc;
}

static int work(void *argument, int fd)
{
    const struct sv_node_opts *opts = argument;
    struct sv_node *node;
    struct sv_probe probe;
    struct sv_probe_result result;
    forget_job();
    int rc = sv_node_open(opts, &node);
    if (rc == SV_OK)
        rc = sv_probe_open(node, opts->gpu, TRIAL_MIB * SV_MIB, opts->timeout_ms, &probe);
    if (rc == SV_OK)
        rc = sv_probe_measure(&probe, 0, &result);
    return rc == SV_OK ? sv_child_tell(fd, &result, sizeof result) : rc;
}

static int run(struct sv_node_opts *opts, struct sv_probe_result *result)
{
    struct sv_child children[2] = { 0 };
    int rc = sv_child_start(&children[SERVER], serve, opts);
    if (rc == SV_OK)
        rc = sv_child_hear(&children[SERVER], 1, 2 * opts->timeout_ms);
    if (rc == SV_OK) {
        opts->scheduler = sv_buffer_data(&children[SERVER].heard);
        rc = sv_child_start(&children[WORKER], work, opts);
    }
    if (rc == SV_OK)
        rc = sv_child_hear(children, 2, 2 * opts->timeout_ms);
    if (rc == SV_OK)
        memcpy(result, sv_buffer_data(&children[WORKER].heard), sizeof *result);
    sv_child_stop(&children[WORKER]);
    sv_child_stop(&children[SERVER]);
    return rc;
}

/* The remedy if the van staged the bytes; NULL where staging is normal. */
static const char *staging_remedy(enum sv_van_kind van, bool on_gpu)
{
    if (van == SV_VAN_RDMA)
        return on_gpu ? "see what gpudirect says of this GPU" : SV_DOCTOR_LOCK_REMEDY;
    if (van == SV_VAN_SHM && on_gpu)
        return "CUDA IPC does not work: run both processes as one user, with the GPU visible to "
               "both, and containers with `--ipc=host --pid=host`; SHARDVAN_LOG=info says more";
    return van == SV_VAN_SHM ? "a memfd was not passed or mapped: raise ulimit -n and -v" : NULL;
}

bool sv_doctor_try(struct sv_doctor *doctor, enum sv_van_kind van, const char *port, int gpu)
{
    /* The trial needs a secret, since the rdma van listens beyond loopback. */
    uint8_t random[SV_JOB_KEY_BYTES];
    char secret[2 * sizeof random + 1];
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(secret, sizeof secret, random, sizeof random);

    char nic[SV_SETTING_BYTES];
    snprintf(nic, sizeof nic, "=%s", port != NULL ? port : "");
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.secret = secret;
    opts.rank = 0;
    opts.workers = opts.servers = opts.threads = 1;
    opts.van = sv_van_name(van);
    opts.nic = port != NULL ? nic : NULL;
    opts.gpu = gpu;
    opts.local_reduce = "off";
    opts.log = sv_variable_is_set("SHARDVAN_LOG") ? NULL : "error";
    opts.timeout_ms = doctor->patience_ms;

    char subject[SV_SETTING_BYTES], memory[32] = "";
    if (gpu != SV_UNSET)
        snprintf(memory, sizeof memory, " GPU %d", gpu);
    snprintf(subject, sizeof subject, "%s%s%s%s", opts.van, port != NULL ? " " : "",
             port != NULL ? port : "", memory);
    struct sv_probe_result result;
    int rc = run(&opts, &result);
    if (rc != SV_OK) {
        bool blames_gpu = gpu != SV_UNSET && rc != SV_EMISMATCH;
        sv_doctor_note(doctor, "transfer", subject, sv_doctor_gravity(doctor, van),
                       blames_gpu ? SV_DOCTOR_GPU_REMEDY : sv_doctor_remedy(rc, opts.van), "%s",
                       sv_last_error());
        return false;
    }
    const char *remedy = result.staged ? staging_remedy(van, gpu != SV_UNSET) : NULL;
    bool by_ipc = van == SV_VAN_SHM && gpu != SV_UNSET;
    sv_doctor_note(doctor, "transfer", subject, remedy != NULL ? SV_VERDICT_WARNING : SV_VERDICT_OK,
                   remedy, "%d MiB came back intact%s: %.1f us, %.3g GB/s", TRIAL_MIB,
                   result.staged ? ", staged"
                   : by_ipc      ? " by CUDA IPC"
                                 : "",
                   result.latency_us, result.gbytes_per_s);
    return true;
}
