/* A job whose links have two rails, and lose one in mid-transfer. It pulls cables, so it runs only
 * in a guest of scripts/rdma-vm. The argument "silent" leaves both ports of the cut rail up. */
#include <unistd.h>

#include "ps/node/internal.h"
#include "tests/support/guest.h"
#include "tests/support/trial.h"

enum {
    CUT_NIC = 1,
    DEADLINE_MS = 60000,
};

static bool silent;

static void choose_nics(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)rank;
    opts->nic = role == SV_ROLE_WORKER ? "rxe0,rxe1" : "rxe2,rxe3";
}

/* On a slow machine a link may carry a round before its second rail has joined. */
static void await_both_rails(struct worker *worker)
{
    for (char path[SV_SETTING_BYTES] = ""; strchr(path, '+') == NULL; usleep(10000)) {
        sv_node_describe_link(worker->node, 0, path, sizeof(path));
    }
}

static void lose_a_rail(struct worker *worker)
{
    /* The second rail's first ARP request then outlasts one try at resolving it. */
    if (worker->rank == 0)
        guest_shell("tc qdisc add dev eth1 root netem delay 250ms");
    job_meet(worker, 2);
    struct trial small = { .seed = 1, .axes = 1, .shape = { 300000 }, .keep = 2 };
    trial_open(worker, &small);
    trial_run(worker, &small, 1);
    await_both_rails(worker);
    if (worker->rank == 0)
        guest_shell("tc qdisc del dev eth1 root");
    uint64_t before[] = { guest_counter(0, "tx"), guest_counter(1, "tx") };
    job_meet(worker, 2);
    trial_run(worker, &small, 2);
    for (int nic = 0; nic < 2; nic++)
        ck_assert_uint_gt(guest_counter(nic, "tx") - before[nic], small.item.in_bytes / 2);

    const uint64_t count = 8 * SV_MIB;
    void *data;
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, count * sizeof(float), &data));
    struct sv_item large = job_item(job_tensor(worker, "large", SV_FLOAT32, count, 0), data);
    job_meet(worker, 2);
    uint64_t under_way = guest_counter(CUT_NIC, "tx") + SV_MIB;
    struct sv_task *task = job_post(worker, &large);
    while (worker->rank == 0 && guest_counter(CUT_NIC, "tx") < under_way)
        ck_assert_int_eq(sv_task_test(task), SV_EAGAIN);
    if (worker->rank == 0)
        guest_shell(silent ? "ip link set sw1 nomaster" : "ip link set sw1 down");
    assert_fails(sv_task_wait(task, DEADLINE_MS), SV_EPEERLOST, "rxe1");
    ck_assert_uint_gt(sv_error_caught()->blamed_count, 0);
    assert_error_says(sv_last_error_ranks(SV_ROLE_SERVER, NULL, 0) > 0 ? "lost server 0"
                                                                       : "worker");
    sv_task_free(task);

    /* A worker may have had the news from the server, before its own link has failed. */
    for (bool noticed = false; !noticed; usleep(10000)) {
        sv_runtime_lock(worker->node->member.runtime);
        noticed = sv_member_generation(&worker->node->member) > 0;
        sv_runtime_unlock(worker->node->member.runtime);
    }
    job_meet(worker, 2);
    trial_run(worker, &small, 3);
    trial_close(worker, &small);
}

START_TEST(the_task_fails_naming_the_nic_and_the_next_round_takes_the_other_rail)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1, .configure = choose_nics }, lose_a_rail);
}
END_TEST

int main(int argc, char **argv)
{
    if (!guest_has_nics(4))
        return suite_skip("this is not a guest of scripts/rdma-vm --nics 4");
    job_van = "rdma";
    silent = argc > 1 && strcmp(argv[1], "silent") == 0;
    return SUITE_RUN("cut_rail",
                     the_task_fails_naming_the_nic_and_the_next_round_takes_the_other_rail);
}
