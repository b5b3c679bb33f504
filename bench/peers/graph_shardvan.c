/* shardvan's all-reduce for graph_ranks.h, through the public API: each rank has a node. */
#include <shardvan/group.h>
#include <shardvan/service.h>
#include <shardvan/status.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bench/peers/graph_ranks.h"

static struct sv_node_opts job = SV_NODE_OPTS_INIT;
static struct sv_node *nodes[RANKS];
static struct sv_group *groups[RANKS];

static void check(int rc)
{
    if (rc != SV_OK) {
        fprintf(stderr, "graph_shardvan: %s\n", sv_last_error());
        _exit(EXIT_FAILURE); /* exit would wait for the other ranks' streams */
    }
}

static void open_rank(int rank)
{
    struct sv_node_opts opts = job;
    opts.rank = rank;
    opts.gpu = 0;
    check(sv_node_open(&opts, &nodes[rank]));
    check(sv_group_open(nodes[rank], NULL, 0, &groups[rank]));
}

static void all_reduce(int rank, const float *in, float *out, size_t count, void *stream)
{
    struct sv_collective call = SV_COLLECTIVE_INIT;
    call.count = count;
    call.in = in;
    call.out = out;
    call.memory = SV_MEMORY_GPU;
    call.ends_on = SV_ENDS_ON_CALLER_STREAM;
    call.stream = stream;
    struct sv_task *task;
    check(sv_group_post(groups[rank], &call, &task));
    check(sv_task_finish(task)); /* a captured call's task has ended already */
}

static void close_rank(int rank)
{
    sv_group_close(groups[rank]);
    sv_node_close(nodes[rank]);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        fprintf(stderr, "usage: graph_shardvan BYTES...\n");
        return 2;
    }
    job.scheduler = "127.0.0.1:0";
    job.workers = RANKS;
    job.servers = 0;
    struct sv_scheduler *scheduler;
    check(sv_scheduler_open(&job, &scheduler));
    job.scheduler = sv_scheduler_address(scheduler);
    int status =
        graph_ranks_run(&(struct graph_way){ open_rank, all_reduce, close_rank }, argv + 1);
    sv_scheduler_close(scheduler);
    return status;
}
