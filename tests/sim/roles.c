/* A scheduler and a plain server, each run until its job is over. */
#include "tests/sim/sim.h"

int sim_run_scheduler(struct sv_node_opts opts)
{
    struct sv_scheduler *scheduler;
    sim_must(sv_scheduler_open(&opts, &scheduler));
    int status = sv_scheduler_wait(scheduler);
    sv_scheduler_close(scheduler);
    return status;
}

void sim_run_server(struct sv_node_opts opts)
{
    struct sv_server *server;
    sim_must(sv_server_open(&opts, &server));
    sim_must(sv_server_wait(server));
    sv_server_close(server);
}
