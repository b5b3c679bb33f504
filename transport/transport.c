/* Opening and closing a transport with its vans, and its share of each pass. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "src/topo/nic.h"
#include "transport/internal.h"

/* Nothing tells when the program frees GPU memory or a stream goes on, so the engine looks: this
 * often while it works, and this often while it idles. */
#define BUSY_TIDY_NS SV_NS_PER_MS
#define IDLE_TIDY_NS (20 * SV_NS_PER_MS)
#define TIDY_PAUSE_FACTOR                                                                          \
    50 /* it costs a driver call for each allocation, so many need longer pauses */

static const struct sv_van_ops *const van_ops[SV_VAN_COUNT] = {
    [SV_VAN_SHM] = &sv_shm_van_ops,
    [SV_VAN_RDMA] = &sv_rails_van_ops,
    [SV_VAN_TCP] = &sv_tcp_van_ops,
};

static int choose_nic(struct sv_transport *transport, struct sv_van_config *config)
{
    const struct sv_settings *settings = transport->config.settings;
    struct sv_nic_choice *nic = &transport->nic;
    unsigned spread = (unsigned)(settings->rank != SV_UNSET ? settings->rank : getpid());
    int status = sv_nic_choose(settings->sysfs, settings->nic,
                               config->gpu != NULL ? config->gpu->bus_id : NULL, spread, nic);
    if (status != SV_OK)
        return status;
    nic->rail_count = sv_min(nic->rail_count, settings->rails);
    for (int i = 0; i < nic->rail_count; i++)
        sv_log(transport->log, nic->doubtful && i == 0 ? SV_LOG_WARN : SV_LOG_INFO,
               "NIC %s port %d: %s", nic->rails[i].name, nic->rails[i].port, nic->reason);
    config->nics = nic;
    return SV_OK;
}

static int open_van(struct sv_transport *transport, enum sv_van_kind kind)
{
    struct sv_van_config config = { .events = &sv_link_events,
                                    .context = transport,
                                    .log = transport->log,
                                    .settings = transport->config.settings,
                                    .host = transport->config.host,
                                    .gpu = transport->config.gpu };
    int status = kind == SV_VAN_RDMA ? choose_nic(transport, &config) : SV_OK;
    if (status == SV_OK)
        status = van_ops[kind]->open(&config, &transport->vans[kind]);
    if (status != SV_OK)
        return sv_fail_within("the %s van cannot start", sv_van_name(kind));
    snprintf(transport->addresses[kind], SV_ADDRESS_BYTES, "%s/%s", transport->doorman.salt,
             transport->vans[kind]->address);
    return SV_OK;
}

static int open_vans(struct sv_transport *transport)
{
    const struct sv_settings *settings = transport->config.settings;
    if (settings->van != SV_VAN_AUTO) {
        /* A host's workers reduce through shm, whatever leads to their servers. */
        bool adds_shm = settings->van != SV_VAN_SHM && settings->role == SV_ROLE_WORKER &&
                        settings->local_reduce == SV_SWITCH_ON;
        int status = open_van(transport, settings->van);
        return status == SV_OK && adds_shm ? open_van(transport, SV_VAN_SHM) : status;
    }
    for (int kind = 0; kind < SV_VAN_COUNT; kind++) {
        int status = open_van(transport, (enum sv_van_kind)kind);
        if (status == SV_OK)
            continue;
        if (kind != SV_VAN_RDMA || settings->nic[0] != '\0')
            return status;
        /* Most hosts have no NIC. One that has a NIC and cannot use it should not go unnoticed. */
        sv_log(transport->log, transport->nic.rail_count > 0 ? SV_LOG_WARN : SV_LOG_INFO,
               "%s; other hosts are reached by tcp", sv_last_error());
    }
    return SV_OK;
}

void sv_transport_trim(struct sv_transport *transport)
{
    transport->trim_due = transport->heaps[SV_HEAP_GPU].slabs != NULL;
    transport->tidied_ns = 0;
}

static void tidy(struct sv_transport *transport)
{
    struct sv_van *shm = transport->vans[SV_VAN_SHM];
    if (!transport->trim_due && (shm == NULL || !shm->needs_tidying))
        return;
    uint64_t now_ns = sv_now_ns();
    if (now_ns - transport->tidied_ns >= transport->tidy_pause_ns) {
        transport->tidied_ns = now_ns;
        bool is_safe = sv_runtime_parked(transport->runtime) == SV_PARKED_NO;
        if (is_safe && transport->trim_due)
            sv_heap_trim(transport);
        transport->trim_due &= !is_safe;
        if (is_safe && shm != NULL)
            shm->ops->tidy(shm);
        uint64_t pause_ns = (sv_now_ns() - now_ns) * TIDY_PAUSE_FACTOR;
        transport->tidy_pause_ns = sv_min(sv_max(pause_ns, BUSY_TIDY_NS), IDLE_TIDY_NS);
    }
    sv_runtime_wake_at(transport->runtime, transport->tidied_ns + IDLE_TIDY_NS);
}

static bool receive(void *context)
{
    struct sv_transport *transport = context;
    bool worked = sv_links_flush(transport);
    for (int kind = 0; kind < SV_VAN_COUNT; kind++)
        if (transport->vans[kind] != NULL)
            worked |= transport->vans[kind]->ops->progress(transport->vans[kind]);
    return worked;
}

/* It flushes because peers should not wait through the work of the later pollers. */
static bool report_moves(void *transport)
{
    bool worked = sv_moves_report(transport);
    return sv_links_flush(transport) || worked;
}

static bool send_and_reap(void *transport)
{
    bool worked = sv_links_flush(transport);
    worked |= sv_links_reap(transport);
    tidy(transport);
    return worked;
}

static bool arm(void *context)
{
    struct sv_transport *transport = context;
    for (int kind = 0; kind < SV_VAN_COUNT; kind++)
        if (transport->vans[kind] != NULL &&
            !transport->vans[kind]->ops->arm(transport->vans[kind]))
            return false;
    return true;
}

static bool flush(void *context)
{
    struct sv_transport *transport = context;
    sv_links_flush(transport);
    return transport->unsent == NULL && transport->closing == NULL && transport->ended == NULL;
}

int sv_transport_open(const struct sv_transport_config *config, struct sv_transport **transport_p)
{
    static const struct sv_poller_ops ops = { receive, report_moves, send_and_reap, arm, flush };
    struct sv_transport *transport = calloc(1, sizeof(*transport));
    if (transport == NULL)
        return sv_fail_memory();
    transport->config = *config;
    transport->log = &config->settings->log;
    transport->runtime = config->runtime;
    int status = sv_doorman_open(&transport->doorman, config->settings->job_key);
    if (status == SV_OK)
        status = open_vans(transport);
    if (status != SV_OK) {
        sv_transport_close(transport);
        return status;
    }
    sv_poller_add(transport->runtime, &transport->poller, &ops, transport);
    *transport_p = transport;
    return SV_OK;
}

int sv_transport_start(struct sv_transport *transport, sv_peer_id self)
{
    transport->self = self;
    int status = SV_OK;
    for (int kind = 0; kind < SV_VAN_COUNT && status == SV_OK; kind++)
        if (transport->vans[kind] != NULL)
            status = sv_runtime_watch(transport->runtime, transport->vans[kind]->fd);
    return status == SV_OK ? sv_runtime_start(transport->runtime, transport->nic.rails[0].name)
                           : status;
}

void sv_transport_stop(struct sv_transport *transport)
{
    struct sv_error before;
    sv_error_save(&before);
    const struct sv_error *why = sv_error_new(SV_ECANCELED, "this node is closing");
    sv_runtime_stop(transport->runtime);
    sv_runtime_lock(transport->runtime);
    sv_links_flush(transport);
    do {
        struct sv_link *link;
        LL_FOREACH(transport->links, link)
            sv_link_close(link, why);
    } while (sv_links_reap(transport) || sv_moves_report(transport));
    sv_runtime_unlock(transport->runtime);
    sv_fail_with(&before);
}

void sv_transport_close(struct sv_transport *transport)
{
    if (transport == NULL)
        return;
    sv_transport_stop(transport);
    sv_runtime_sync_streams(transport->runtime);
    sv_heaps_close(transport);
    while (transport->regions != NULL)
        sv_region_close(transport, &transport->regions->region);
    for (int kind = 0; kind < SV_VAN_COUNT; kind++)
        if (transport->vans[kind] != NULL)
            transport->vans[kind]->ops->close(transport->vans[kind]);
    struct sv_link *link, *next;
    LL_FOREACH_SAFE(transport->links, link, next) {
        sv_error_free(link->error);
        free(link);
    }
    sv_doorman_close(&transport->doorman);
    free(transport);
}

const char *sv_transport_address(const struct sv_transport *transport, enum sv_van_kind van)
{
    return transport->vans[van] != NULL ? transport->addresses[van] : NULL;
}

uint64_t sv_transport_staged_bytes(const struct sv_transport *transport)
{
    return transport->staged_bytes;
}
