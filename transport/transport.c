/* Opening and closing a transport with its vans. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "src/topo/nic.h"
#include "transport/internal.h"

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

int sv_transport_open(const struct sv_transport_config *config, struct sv_transport **transport_p)
{
    struct sv_transport *transport = calloc(1, sizeof(*transport));
    if (transport == NULL)
        return sv_fail_memory();
    transport->config = *config;
    transport->log = &config->settings->log;
    sv_transport_count_gpu(transport, 1);
    int status = sv_engine_open(transport);
    if (status == SV_OK)
        status = sv_doorman_open(&transport->doorman, config->settings->job_key);
    if (status == SV_OK)
        status = open_vans(transport);
    if (status != SV_OK) {
        sv_transport_close(transport);
        return status;
    }
    *transport_p = transport;
    return SV_OK;
}

static int pin_engine(struct sv_transport *transport)
{
    const struct sv_settings *settings = transport->config.settings;
    const struct sv_gpu *gpu = transport->config.gpu;
    cpu_set_t cores = settings->cores;
    int status = SV_OK;
    if (settings->cores_near)
        status = sv_cores_near(settings->sysfs, transport->nic.rails[0].name,
                               gpu != NULL ? gpu->bus_id : NULL, &cores);
    if (status == SV_OK && CPU_COUNT(&cores) > 0 &&
        pthread_setaffinity_np(transport->engine.thread, sizeof(cores), &cores) != 0)
        status = sv_fail(SV_EINVAL, "this process may run on none of the cores that SHARDVAN_CORES "
                                    "or the option cores asks for");
    if (status == SV_OK || !settings->cores_near)
        return status;
    sv_log(transport->log, SV_LOG_WARN, "the engine is not pinned: %s", sv_last_error());
    return SV_OK;
}

int sv_transport_start(struct sv_transport *transport, sv_peer_id self)
{
    transport->self = self;
    int status = sv_engine_start(transport);
    return status == SV_OK ? pin_engine(transport) : status;
}

void sv_transport_stop(struct sv_transport *transport)
{
    struct sv_error before = *sv_error_last();
    sv_engine_stop(transport);
    sv_transport_lock(transport);
    sv_links_flush(transport);
    do {
        struct sv_link *link;
        LL_FOREACH(transport->links, link) {
            sv_error_init(sv_error_last(), SV_ECANCELED, "this node is closing");
            sv_link_close(link);
        }
    } while (sv_links_reap(transport) || sv_moves_report(transport));
    sv_transport_unlock(transport);
    *sv_error_last() = before;
}

void sv_transport_close(struct sv_transport *transport)
{
    if (transport == NULL)
        return;
    sv_transport_stop(transport);
    sv_streams_close(transport);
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
    sv_reducers_close(transport->reducers);
    sv_doorman_close(&transport->doorman);
    sv_engine_close(transport);
    sv_transport_count_gpu(transport, -1);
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
