/* Reductions in host memory on the node's thread budget: now, or beside the engine's passes. */
#include "transport/internal.h"

int sv_transport_hire(struct sv_transport *transport, const struct sv_thread_budget *thread_budget)
{
    transport->thread_budget = *thread_budget;
    return sv_reducers_open(thread_budget->threads, &transport->reducers);
}

void sv_transport_reduce(struct sv_transport *transport, const struct sv_reduction *reduction,
                         bool overlaps)
{
    const struct sv_thread_budget *thread_budget = &transport->thread_budget;
    if (transport->reducers != NULL)
        sv_reducers_run(transport->reducers, reduction,
                        overlaps ? thread_budget->shared_threads : thread_budget->threads);
    else
        sv_reduce_cpu(sv_isa_for(reduction), reduction);
}

int sv_reducing_start(struct sv_transport *transport, struct sv_reducing *reducing)
{
    sv_reducers_post(transport->reducers, &reducing->job, transport->thread_budget.threads);
    if (sv_reduce_job_done(&reducing->job))
        return SV_OK;
    DL_APPEND(transport->reducings, reducing);
    return SV_EAGAIN;
}

bool sv_reducings_suffice(const struct sv_transport *transport)
{
    return transport->reducings != NULL && sv_reducers_have_enough(transport->reducers);
}

bool sv_reducings_poll(struct sv_transport *transport)
{
    if (transport->reducings == NULL)
        return false;
    sv_reducers_help(transport->reducers);
    struct sv_reducing *reducing, *next;
    DL_FOREACH_SAFE(transport->reducings, reducing, next) {
        if (sv_reduce_job_done(&reducing->job)) {
            DL_DELETE(transport->reducings, reducing);
            reducing->done(reducing);
        }
    }
    return true;
}
