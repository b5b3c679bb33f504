/* Channels on GPU memory. The argument names the van. This file is built twice: for a real GPU,
 * and with the stand-ins. A context takes a second to start, so each job plays several scenes. */
#include <sys/mman.h>

#include "tests/channel/gpu_faults.h"
#include "tests/channel/gpu_flow.h"
#include "tests/support/fake_gpu.h"

#define SMALL 20000, 40000
#define LARGE 917504, 1835008

static void run_flows(struct member *member, const struct flow *flows, size_t count)
{
    const int divisor = strcmp(job_van, "rdma") == 0 ? 20 : ON_STAND_INS ? 4 : 1;
    for (size_t i = 0; i < count; i++) {
        struct flow flow = flows[i];
        flow.rounds = (int)sv_max(flow.rounds / divisor, 2);
        flow_run(member, &flow);
    }
}

static void drive_every_way(struct member *member)
{
    static const struct flow flows[] = {
        { "host waits",
          { HOST_WAITS, HOST_WAITS, NO_STREAM },
          { HOST_WAITS, NO_STREAM },
          50,
          SMALL },
        { "stream waits",
          { STREAM_WAITS, STREAM_WAITS, HOST_WAITS },
          { STREAM_WAITS, HOST_WAITS },
          50,
          SMALL },
        { "as they come",
          { HOST_WAITS, STREAM_WAITS, NO_STREAM },
          { AS_THEY_COME, AS_THEY_COME },
          40,
          SMALL },
        { "all run ahead", { AHEAD, AHEAD, AHEAD }, { AHEAD, AHEAD }, 16, SMALL },
        { "all replay graphs", { GRAPH, GRAPH, GRAPH }, { GRAPH, GRAPH }, 40, SMALL },
        { "some replay graphs", { GRAPH, AHEAD, HOST_WAITS }, { GRAPH, AS_THEY_COME }, 16, SMALL },
        { "large tensors",
          { HOST_WAITS, STREAM_WAITS, NO_STREAM },
          { STREAM_WAITS, HOST_WAITS },
          12,
          LARGE },
    };
    run_flows(member, flows, SV_COUNT_OF(flows));
}

START_TEST(every_byte_arrives_however_the_ends_are_driven)
{
    members_run((struct job_plan){ .workers = 3, .servers = 2 }, NULL, drive_every_way);
}
END_TEST

static bool is_first(enum sv_role role, int rank)
{
    (void)role;
    return rank == 0;
}

static void mix_memories(struct member *member)
{
    static const struct flow flows[] = {
        { "mixed, host waits",
          { HOST_WAITS, HOST_WAITS },
          { AS_THEY_COME, HOST_WAITS },
          16,
          SMALL },
        { "mixed, ahead", { AHEAD, HOST_WAITS }, { AHEAD, AS_THEY_COME }, 16, SMALL },
        { "mixed, graphs", { GRAPH, HOST_WAITS }, { GRAPH, HOST_WAITS }, 16, SMALL },
    };
    run_flows(member, flows, SV_COUNT_OF(flows));
}

START_TEST(gpu_and_host_ends_share_a_channel)
{
    members_run((struct job_plan){ .workers = 2, .servers = 2 }, is_first, mix_memories);
}
END_TEST

static void try_the_edges(struct member *member)
{
    call_on_a_busy_slot(member);
    send_less_than_a_place_holds(member);
    offer_host_pointers(member);
    answer_more_than_a_place_holds(member);
    cancel_at_each_end(member);
    answer_and_close_at_once(member);
    close_ahead_of_the_stream(member);
    use_the_store_beside_a_channel(member);
}

START_TEST(busy_slots_misfits_and_cancels_lose_no_byte_and_hold_no_stream)
{
    members_run((struct job_plan){ .workers = 1, .servers = 1 }, NULL, try_the_edges);
}
END_TEST

static void wait_in_vain(struct member *member)
{
    leave_calls_unanswered(member);
    close_with_an_answer_that_nobody_asks_for(member);
}

START_TEST(an_unanswered_call_fails_after_the_timeout)
{
    members_run(
        (struct job_plan){ .workers = 1, .servers = 1, .timeout_ms = UNANSWERED_TIMEOUT_MS }, NULL,
        wait_in_vain);
}
END_TEST

START_TEST(a_killed_server_releases_streams_and_graphs)
{
    members_run((struct job_plan){ .workers = 1, .servers = 2 }, NULL, kill_servers);
    members_run((struct job_plan){ .workers = 1, .servers = 2 }, NULL, kill_a_bystander);
}
END_TEST

START_TEST(a_lost_worker_releases_a_servers_graph)
{
    members_run((struct job_plan){ .workers = 2, .servers = 1 }, NULL, lose_workers);
}
END_TEST

START_TEST(a_worker_that_closes_costs_no_other_its_last_answer)
{
    members_run((struct job_plan){ .workers = 2, .servers = 1 }, NULL,
                close_before_another_is_answered);
}
END_TEST

static _Atomic int *ipc_refusals;

/* With two of each role, one pair cannot map either way, two only one way, and one both ways. */
static void refuse_ipc(struct member *member)
{
    static const struct flow flows[] = {
        { "no IPC, host waits",
          { HOST_WAITS, NO_STREAM },
          { HOST_WAITS, AS_THEY_COME },
          16,
          SMALL },
        { "no IPC, ahead", { AHEAD, AHEAD }, { AHEAD, AHEAD }, 16, SMALL },
        { "no IPC, graphs", { GRAPH, GRAPH }, { GRAPH, GRAPH }, 16, SMALL },
    };
    if (member->rank == 0)
        fake_gpu_refuse_ipc(ipc_refusals);
    run_flows(member, flows, SV_COUNT_OF(flows));
}

START_TEST(memory_that_cannot_be_mapped_is_staged)
{
    ipc_refusals = mmap(NULL, sizeof(*ipc_refusals), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(ipc_refusals, MAP_FAILED);
    members_run((struct job_plan){ .workers = 2, .servers = 2 }, NULL, refuse_ipc);
    ck_assert_int_gt(*ipc_refusals, 0);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    rig_skip_unless(NULL);
    if (strcmp(job_van, "rdma") == 0)
        return SUITE_RUN("exchange_gpu", gpu_and_host_ends_share_a_channel);
    /* Only shm maps, and only the stand-in can refuse to. NULL ends the list. */
    bool can_refuse = ON_STAND_INS && strcmp(job_van, "shm") == 0;
    return SUITE_RUN(
        "exchange_gpu", every_byte_arrives_however_the_ends_are_driven,
        gpu_and_host_ends_share_a_channel,
        busy_slots_misfits_and_cancels_lose_no_byte_and_hold_no_stream,
        an_unanswered_call_fails_after_the_timeout, a_killed_server_releases_streams_and_graphs,
        a_lost_worker_releases_a_servers_graph, a_worker_that_closes_costs_no_other_its_last_answer,
        can_refuse ? memory_that_cannot_be_mapped_is_staged : NULL);
}
