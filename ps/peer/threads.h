/* How the members on a host divide its cores. */
#ifndef SV_PS_PEER_THREADS_H
#define SV_PS_PEER_THREADS_H

#include "transport/transport.h"

struct sv_host_load {
    int cores;            /* that this process may use */
    int workers, servers; /* on its host, itself included, so its own role has at least one */
};

/* threads is the setting, or SV_UNSET. */
struct sv_thread_budget sv_thread_budget_choose(const struct sv_host_load *host, enum sv_role role,
                                                int threads);

#endif
