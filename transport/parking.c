/* Keeping the engine clear of the program's parked streams, and giving GPU memory back when none is
 * in the way. */
#include "transport/internal.h"

/* Nothing tells when the program frees GPU memory or a stream goes on, so the engine looks: this
 * often while it works, and this often while it idles. */
#define BUSY_TIDY_NS SV_NS_PER_MS
#define IDLE_TIDY_NS (20 * SV_NS_PER_MS)
#define TIDY_PAUSE_FACTOR                                                                          \
    50 /* it costs a driver call for each allocation, so many need longer pauses */

/* Of this process's transports: those that have a GPU, and the servers' that have launched work. */
static atomic_int gpu_transports, launching_servers;

void sv_transport_count_gpu(const struct sv_transport *transport, int change)
{
    gpu_transports += transport->config.gpu != NULL ? change : 0;
    launching_servers += transport->serves_on_gpu ? change : 0;
}

void sv_transport_note_launch(struct sv_transport *transport)
{
    if (transport->serves_on_gpu || transport->config.settings->role != SV_ROLE_SERVER)
        return;
    transport->serves_on_gpu = true;
    launching_servers++;
}

bool sv_process_has_one_gpu_member(void)
{
    return gpu_transports == 1;
}

bool sv_process_serves_on_gpu(void)
{
    return launching_servers > 0;
}

void sv_parking_add(struct sv_transport *transport, struct sv_parking *parking)
{
    DL_APPEND(transport->parkings, parking);
}

void sv_parking_remove(struct sv_transport *transport, struct sv_parking *parking)
{
    if (parking->prev != NULL)
        DL_DELETE(transport->parkings, parking);
}

enum sv_parked sv_transport_parked(struct sv_transport *transport)
{
    enum sv_parked most = SV_PARKED_NO;
    struct sv_parking *parking;
    DL_FOREACH(transport->parkings, parking) {
        enum sv_parked state = parking->state(parking);
        most = state > most ? state : most;
    }
    return most;
}

static bool is_unparked(void *transport)
{
    return sv_transport_parked(transport) != SV_PARKED_YES;
}

int sv_transport_await_streams(struct sv_transport *transport)
{
    uint64_t timeout_ms = transport->config.settings->timeout_ms;
    if (is_unparked(transport) ||
        sv_transport_wait(transport, is_unparked, transport, sv_deadline_ns(timeout_ms)))
        return SV_OK;
    return sv_fail(SV_ETIMEDOUT, "a stream still waits for an earlier task or channel call of this "
                                 "node, which work on GPU memory has to follow");
}

void sv_transport_trim(struct sv_transport *transport)
{
    transport->trim_due = transport->heaps[SV_HEAP_GPU].slabs != NULL;
    transport->tidied_ns = 0;
}

void sv_transport_tidy(struct sv_transport *transport)
{
    struct sv_van *shm = transport->vans[SV_VAN_SHM];
    if (!transport->trim_due && (shm == NULL || !shm->needs_tidying))
        return;
    uint64_t now_ns = sv_now_ns();
    if (now_ns - transport->tidied_ns >= transport->tidy_pause_ns) {
        transport->tidied_ns = now_ns;
        bool is_safe = sv_transport_parked(transport) == SV_PARKED_NO;
        if (is_safe && transport->trim_due)
            sv_heap_trim(transport);
        transport->trim_due &= !is_safe;
        if (is_safe && shm != NULL)
            shm->ops->tidy(shm);
        uint64_t pause_ns = (sv_now_ns() - now_ns) * TIDY_PAUSE_FACTOR;
        transport->tidy_pause_ns = sv_min(sv_max(pause_ns, BUSY_TIDY_NS), IDLE_TIDY_NS);
    }
    sv_transport_wake_at(transport, transport->tidied_ns + IDLE_TIDY_NS);
}
