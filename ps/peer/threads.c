/* Dividing a host's cores among its members.
 *
 * While workers only wait, the servers divide all the cores. While they copy, a server has an equal
 * share, and the workers divide the rest. More threads than cores made that a third slower. */
#include "ps/peer/internal.h"

enum {
    MAX_SERVER_THREADS = 16,
    MAX_WORKER_THREADS = 4,
};

static int threads_within(int cores, int most)
{
    return cores < 1 ? 1 : cores < most ? cores : most;
}

struct sv_thread_budget sv_thread_budget_choose(const struct sv_host_load *host, enum sv_role role,
                                                int threads)
{
    int share = host->cores / (host->servers + host->workers);
    struct sv_thread_budget budget = { threads, threads, .has_own_core = share > 0 };
    if (threads != SV_UNSET)
        return budget;
    if (role == SV_ROLE_SERVER) {
        budget.threads = threads_within(host->cores / host->servers, MAX_SERVER_THREADS);
        budget.shared_threads = threads_within(share, MAX_SERVER_THREADS);
    } else {
        int rest = share > 0 ? (host->cores - host->servers * share) / host->workers : 0;
        budget.threads = budget.shared_threads = threads_within(rest, MAX_WORKER_THREADS);
    }
    return budget;
}
