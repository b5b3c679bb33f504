/* A reader's process: it attaches to the job, pulls the set in a few passes, and leaves. */
#include <stdio.h>

#include "tests/sim/schedule/schedule.h"

enum {
    MAX_PULLS = 4
};

static int last_pass; /* that a reader has pulled in */

static bool has_news(void *unused)
{
    (void)unused;
    return (job.set.newest != 0 && job.pass > last_pass) || job.dismisses_reader || job.is_over;
}

static bool await_pass(void)
{
    sim_await("a pass", has_news, NULL, SV_NEVER);
    last_pass = job.pass;
    return !job.dismisses_reader && !job.is_over;
}

static int find_set(struct worker *reader)
{
    size_t count = 0;
    int status = sv_set_open(reader->node, "set", NULL, &reader->set);
    if (status == SV_OK)
        status =
            sv_node_tensors(reader->node, reader->set, reader->set_tensors, SET_TENSORS, &count);
    if (status == SV_OK && count != SET_TENSORS)
        sim_fail("the set has %zu tensors", count);
    return status;
}

static int pull(struct worker *reader)
{
    struct operation operation = { .kind = set_pull_kind };
    int status = operation.kind->post(reader, &operation);
    if (status == SV_OK && operation.task == NULL) /* the set has been lost meanwhile */
        return SV_EVERSION;
    if (status == SV_OK)
        status = sv_task_wait(operation.task, SV_WAIT_DEFAULT);
    if (vet(status, operation.kind->name) == SV_OK)
        operation.kind->check(reader, &operation);
    operation_free(reader, &operation);
    sv_set_release(reader->set);
    return status;
}

bool reader_run(int rank)
{
    static int attachments;
    struct worker reader = { 0 };
    struct sv_node_opts opts = member_opts(rank);
    char name[32];
    if (!await_pass())
        return true;
    snprintf(name, sizeof(name), "reader-%d", ++attachments);
    opts.attach = name;
    opts.workers = 1;
    opts.servers = SV_UNSET;
    if (vet_joining(sv_node_open(&opts, &reader.node)) != SV_OK)
        return false;
    sim_note("has attached");
    if (vet(find_set(&reader), "finding the set") == SV_OK)
        for (uint64_t left = sim_random(MAX_PULLS); pull(&reader) == SV_OK && left > 0; left--)
            if (!await_pass())
                break;
    sv_node_leave(reader.node);
    buffers_check(&reader, 0);
    sv_node_close(reader.node);
    return false;
}
