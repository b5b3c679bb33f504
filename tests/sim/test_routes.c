/* Collectives on simulated clusters, with default settings: their results, and what each NIC
 * carries, against the least possible and against the planner. It prints the figures. With --large
 * it runs 64 hosts of 8 ranks instead: at 8 MiB in host memory, and at 25 MiB on hollow GPUs. */
#include <stdio.h>

#include "src/layout/traffic.h"
#include "tests/sim/sim.h"
#include "tests/support/suite.h"

enum {
    MAX_HOSTS = 72,
    MAX_NICS = 8,
    MAX_RANKS = 512,
    MAX_NCCL_CALLS = 16,
    VALUES = 13, /* so few that a sum over 16 ranks is exact in bfloat16 */
};

#define TOLERANCE 1.05
#define NOTHING 0.01 /* of N: what a link may carry if its least is 0 */

enum scope {
    OF_ALL,
    WITHIN_HOSTS,
    OF_RAILS
};

enum gpus {
    NO_GPUS,
    FULL_GPUS,
    HOLLOW_GPUS /* results are not checked; see sim_opts */
};

/* One operation, which every group of its scope runs. */
struct step {
    enum sv_collective_kind kind;
    double least; /* what the busiest host must carry each way, in N */
    enum scope scope;
    bool is_bfloat16;
};

static struct job {
    int hosts, ranks_on[MAX_HOSTS], nics; /* a host's processes take its NICs in turn */
    int spare_hosts, spare_servers;       /* the servers of each */
    uint64_t bytes;                       /* N, a rank's larger buffer */
    enum gpus gpus;                       /* each rank has its own, and its buffers are there */
    const struct step *steps;
    size_t step_count;

    int workers, servers;
    struct sv_cluster_member members[MAX_RANKS];
    struct sv_cluster_server spares[MAX_RANKS];
    int rails[MAX_RANKS];
    uint64_t arrivals, departures; /* at the workers' meetings */
    uint64_t began_ns, ended_ns;
    uint64_t nccl_calls; /* the most that a rank has made in this step */
    struct sim_counters before[MAX_HOSTS][MAX_NICS];
} job;

/* --- What the NICs have carried --- */

static uint64_t bytes_since(struct sim_traffic now, struct sim_traffic before)
{
    return now.message_bytes + now.transfer_bytes - before.message_bytes - before.transfer_bytes;
}

static struct sv_traffic carried_by(int host, int nic)
{
    struct sim_counters now = sim_nic_counters(host, nic), before = job.before[host][nic];
    return (struct sv_traffic){ bytes_since(now.sent, before.sent),
                                bytes_since(now.received, before.received) };
}

static size_t element_bytes_of(const struct step *step)
{
    return step->is_bfloat16 ? sizeof(uint16_t) : sizeof(float);
}

static uint64_t count_of(const struct step *step, int members)
{
    uint64_t elements = job.bytes / element_bytes_of(step);
    return sv_recipe_of(step->kind)->member_axes > 0 ? elements / (uint64_t)members : elements;
}

static int root_of(int members)
{
    return members / 2;
}

static void plan_step(const struct step *step, struct sv_traffic planned[MAX_HOSTS][MAX_NICS])
{
    struct sv_traffic traffic[2 * MAX_RANKS] = { 0 };
    struct sv_cluster *cluster;
    struct sv_cluster_spec spec = { job.members, job.spares, job.workers, job.servers, 0 };
    sim_must(sv_cluster_new(&spec, &cluster));
    struct sv_route route =
        sv_route_of_collective(cluster, sv_recipe_of(step->kind), count_of(step, job.workers),
                               element_bytes_of(step), root_of(job.workers));
    sim_must(sv_route_add_traffic(&route, traffic, traffic + job.workers));
    sv_cluster_free(cluster);
    for (int i = 0; i < job.workers + job.servers; i++) {
        int host = i < job.workers ? job.members[i].host : job.spares[i - job.workers].host;
        planned[host][job.rails[i] % job.nics].sent_bytes += traffic[i].sent_bytes;
        planned[host][job.rails[i] % job.nics].received_bytes += traffic[i].received_bytes;
    }
}

/* The plan leaves out records, which go both ways. */
static bool agrees(uint64_t bytes, uint64_t planned_bytes, double record_bytes)
{
    return bytes >= planned_bytes && (double)(bytes - planned_bytes) <= record_bytes;
}

static void check_plan(const struct step *step)
{
    struct sv_traffic planned[MAX_HOSTS][MAX_NICS] = { 0 };
    double record_bytes = (TOLERANCE - 1) * step->least * (double)job.bytes / job.nics;
    plan_step(step, planned);
    for (int host = 0; host < job.hosts + job.spare_hosts; host++)
        for (int nic = 0; nic < job.nics; nic++) {
            struct sv_traffic carried = carried_by(host, nic), plan = planned[host][nic];
            if (!agrees(carried.sent_bytes, plan.sent_bytes, record_bytes) ||
                !agrees(carried.received_bytes, plan.received_bytes, record_bytes))
                sim_fail("%s: NIC %d of host %d sent %zu bytes and received %zu; the plan has %zu "
                         "and %zu",
                         sv_recipe_of(step->kind)->name, nic, host, (size_t)carried.sent_bytes,
                         (size_t)carried.received_bytes, (size_t)plan.sent_bytes,
                         (size_t)plan.received_bytes);
        }
}

static void check_links(const struct step *step)
{
    uint64_t most = 0, across_rails = 0, links = 0;
    for (int host = 0; host < job.hosts + job.spare_hosts; host++)
        for (int nic = 0; nic < job.nics; nic++) {
            struct sv_traffic carried = carried_by(host, nic);
            struct sim_counters now = sim_nic_counters(host, nic);
            most = sv_max(most, sv_max(carried.sent_bytes, carried.received_bytes));
            across_rails += now.across_rails_bytes - job.before[host][nic].across_rails_bytes;
            links = sv_max(links, now.links);
        }
    const char *name = sv_recipe_of(step->kind)->name;
    double share = (double)job.bytes / job.nics, carried = (double)most / share;
    printf("%-14s busiest NIC %.4f N / %d, least %.4f; %zu bytes across rails; %zu links; "
           "%zu NCCL calls; %.0f us\n",
           name, carried, job.nics, step->least, (size_t)across_rails, (size_t)links,
           (size_t)job.nccl_calls, (double)(job.ended_ns - job.began_ns) / SV_NS_PER_US);
    fflush(stdout);
    if (carried > (step->least > 0 ? TOLERANCE * step->least : NOTHING))
        sim_fail("%s: a NIC carried %.4f N / %d, and the least is %.4f", name, carried, job.nics,
                 step->least);
    if (across_rails > 0 && step->kind != SV_ALL_TO_ALL)
        sim_fail("%s: %zu bytes crossed rails", name, (size_t)across_rails);
    bool is_staged = job.gpus != NO_GPUS && step->kind != SV_ALL_TO_ALL && step->kind != SV_SEND;
    if ((job.nccl_calls > 0) != is_staged || job.nccl_calls > MAX_NCCL_CALLS)
        sim_fail("%s: a rank made %zu NCCL calls", name, (size_t)job.nccl_calls);
    /* The plan also delivers a broadcast to its root's host, which NCCL serves. */
    if (step->scope == OF_ALL && step->kind != SV_SEND &&
        !(is_staged && step->kind == SV_BROADCAST))
        check_plan(step);
}

/* --- The workers --- */

static bool has_departed(void *meeting)
{
    return job.departures > *(uint64_t *)meeting;
}

/* Wait for all workers, without the network. The last checks the step that has ended, if any. */
static void meet(const struct step *ended)
{
    uint64_t meeting = job.departures;
    if (++job.arrivals % (uint64_t)job.workers != 0) {
        sim_await("the other workers", has_departed, &meeting, SV_NEVER);
        return;
    }
    job.ended_ns = sim_now_ns();
    if (ended != NULL)
        check_links(ended);
    for (int host = 0; host < job.hosts + job.spare_hosts; host++)
        for (int nic = 0; nic < job.nics; nic++)
            job.before[host][nic] = sim_nic_counters(host, nic);
    job.began_ns = sim_now_ns();
    job.nccl_calls = 0;
    job.departures++;
    sim_notify(NULL);
}

static uint32_t value_at(int member, uint64_t index)
{
    return (((uint32_t)index * 2654435761U >> 12) + (uint32_t)member) % VALUES;
}

/* The bits of a whole number, of which bfloat16 has the upper half. */
static uint32_t bits_of(const struct step *step, uint32_t value)
{
    float number = (float)value;
    uint32_t bits;
    memcpy(&bits, &number, sizeof(bits));
    return step->is_bfloat16 ? bits >> 16 : bits;
}

/* sums has the sum over the members for each value of the first. */
static uint32_t expected_at(const struct sv_collective *collective, int self, const uint32_t *sums,
                            uint64_t index)
{
    uint64_t count = collective->count, own = (uint64_t)self * count;
    switch (collective->kind) {
    case SV_ALL_REDUCE:
        return sums[value_at(0, index)];
    case SV_REDUCE_SCATTER:
        return sums[value_at(0, own + index)];
    case SV_ALL_GATHER:
        return value_at((int)(index / count), index % count);
    case SV_ALL_TO_ALL:
        return value_at((int)(index / count), own + index % count);
    default:
        return value_at(collective->peer, index);
    }
}

static void check_output(const struct step *step, const struct sv_collective *collective,
                         const struct sv_group *group, uint64_t count)
{
    uint32_t sums[VALUES] = { 0 };
    int self = sv_group_index(group);
    for (uint32_t first = 0; first < VALUES; first++)
        for (int member = 0; member < sv_group_size(group); member++)
            sums[first] += (first + (uint32_t)member) % VALUES;
    for (uint64_t i = 0; i < count; i++) {
        uint32_t bits = step->is_bfloat16 ? ((const uint16_t *)collective->out)[i]
                                          : ((const uint32_t *)collective->out)[i];
        if (bits != bits_of(step, expected_at(collective, self, sums, i)))
            sim_fail("%s: element %zu of member %d is wrong", sv_recipe_of(step->kind)->name,
                     (size_t)i, self);
    }
}

static void fill(const struct step *step, int member, void *data, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        if (step->is_bfloat16)
            ((uint16_t *)data)[i] = (uint16_t)bits_of(step, value_at(member, i));
        else
            ((uint32_t *)data)[i] = bits_of(step, value_at(member, i));
    }
}

static void *buffer_new(struct sv_node *node, uint64_t bytes)
{
    void *data;
    if (job.gpus == NO_GPUS)
        return sim_alloc(bytes);
    sim_must(sv_alloc(node, SV_MEMORY_GPU, bytes, &data));
    return data;
}

static void buffer_free(struct sv_node *node, void *data)
{
    if (job.gpus == NO_GPUS)
        free(data);
    else
        sim_must(sv_free(node, data));
}

static uint64_t nccl_calls_of(struct sv_node *node)
{
    struct sv_stats stats = { .size = sizeof(stats) };
    sim_must(sv_node_stats(node, &stats));
    return stats.nccl_calls;
}

/* For a send, rank 0 sends to rank 1 and the others do nothing. */
static void run_step(const struct step *step, struct sv_node *node, struct sv_group *group)
{
    int members = sv_group_size(group), self = sv_group_index(group);
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    struct sv_task *task;
    collective.kind = step->kind == SV_SEND && self == 1 ? SV_RECEIVE : step->kind;
    collective.memory = job.gpus != NO_GPUS ? SV_MEMORY_GPU : SV_MEMORY_HOST;
    collective.dtype = step->is_bfloat16 ? SV_BFLOAT16 : SV_FLOAT32;
    collective.count = count_of(step, members);
    collective.peer = step->kind == SV_SEND ? 1 - self : root_of(members);
    uint64_t whole = count_of(step, members);
    whole *= sv_recipe_of(step->kind)->member_axes > 0 ? (uint64_t)members : 1;
    uint64_t in_count = step->kind == SV_ALL_GATHER ? collective.count : whole;
    uint64_t out_count = step->kind == SV_REDUCE_SCATTER ? collective.count : whole;
    void *in = buffer_new(node, in_count * element_bytes_of(step));
    bool is_in_place = sv_recipe_of(step->kind)->member_axes == 0;
    collective.in = in;
    collective.out = is_in_place ? in : buffer_new(node, out_count * element_bytes_of(step));
    if (job.gpus != HOLLOW_GPUS)
        fill(step, self, in, in_count);
    uint64_t calls_before = nccl_calls_of(node);
    meet(NULL);
    if (step->kind != SV_SEND || self < 2) {
        sim_must(sv_group_post(group, &collective, &task));
        sim_must(sv_task_finish(task));
    }
    job.nccl_calls = sv_max(job.nccl_calls, nccl_calls_of(node) - calls_before);
    if (job.gpus != HOLLOW_GPUS && (step->kind != SV_SEND || self == 1))
        check_output(step, &collective, group, out_count);
    meet(step);
    if (!is_in_place)
        buffer_free(node, collective.out);
    buffer_free(node, in);
}

static struct sv_node_opts opts_of(int rank)
{
    struct sv_node_opts opts = sim_node_opts();
    opts.rank = rank;
    opts.workers = job.workers;
    opts.servers = job.servers;
    opts.threads = 1;
    return opts;
}

static struct sv_group *open_group(struct sv_node *node, enum scope scope)
{
    int self = sv_node_rank(node), ranks[MAX_RANKS], count = 0;
    struct sv_group *group;
    for (int rank = 0; rank < job.workers; rank++)
        if (scope == OF_ALL || (scope == OF_RAILS && job.rails[rank] == job.rails[self]) ||
            (scope == WITHIN_HOSTS && job.members[rank].host == job.members[self].host))
            ranks[count++] = rank;
    sim_must(sv_group_open(node, ranks, count, &group));
    return group;
}

/* A group's first call on GPUs also has its members tell each other where they are. */
static void meet_on_gpus(struct sv_group *group)
{
    struct sv_collective empty = SV_COLLECTIVE_INIT;
    struct sv_task *task;
    empty.memory = SV_MEMORY_GPU;
    sim_must(sv_group_post(group, &empty, &task));
    sim_must(sv_task_finish(task));
}

static void work(void *member)
{
    struct sv_node_opts opts = opts_of(((struct sv_cluster_member *)member)->rank);
    struct sv_node *node;
    opts.gpu = job.gpus != NO_GPUS ? job.rails[opts.rank] : SV_UNSET;
    sim_must(sv_node_open(&opts, &node));
    struct sv_group *groups[] = { open_group(node, OF_ALL), open_group(node, WITHIN_HOSTS),
                                  open_group(node, OF_RAILS) };
    if (job.gpus != NO_GPUS)
        meet_on_gpus(groups[OF_ALL]);
    for (const struct step *step = job.steps; step < job.steps + job.step_count; step++)
        run_step(step, node, groups[step->scope]);
    sv_node_close(node);
}

/* --- Jobs --- */

static void schedule(void *unused)
{
    (void)unused;
    sim_must(sim_run_scheduler(opts_of(SV_UNSET)));
}

static void serve(void *server)
{
    sim_run_server(opts_of((int)((struct sv_cluster_server *)server - job.spares)));
}

static void launch(void *unused)
{
    static struct sim_process *processes[2 * MAX_RANKS];
    struct sim_process *scheduler =
        sim_spawn((struct sim_place){ 0 }, "the scheduler", schedule, unused);
    for (int i = 0; i < job.workers + job.servers; i++) {
        int server = i - job.workers;
        struct sim_place place = { .host =
                                       server < 0 ? job.members[i].host : job.spares[server].host,
                                   .first_nic = job.rails[i] % job.nics,
                                   .nics = 1 };
        char name[32];
        snprintf(name, sizeof(name), server < 0 ? "worker %d" : "server %d",
                 server < 0 ? i : server);
        processes[i] = server < 0 ? sim_spawn(place, name, work, &job.members[i])
                                  : sim_spawn(place, name, serve, &job.spares[server]);
    }
    for (int i = 0; i < job.workers + job.servers; i++)
        sim_wait_for(processes[i]);
    sim_wait_for(scheduler);
}

/* Hosts after the last in ranks_on have as many ranks as that one. */
static void run_job(const struct step *steps, size_t step_count)
{
    job.steps = steps;
    job.step_count = step_count;
    for (int host = 0, ranks = 0; host < job.hosts; host++) {
        ranks = job.ranks_on[host] > 0 ? job.ranks_on[host] : ranks;
        for (int rail = 0; rail < ranks; rail++, job.workers++) {
            job.members[job.workers] = (struct sv_cluster_member){ job.workers, host, false };
            job.rails[job.workers] = rail;
        }
    }
    for (; job.servers < job.spare_hosts * job.spare_servers; job.servers++) {
        job.spares[job.servers] =
            (struct sv_cluster_server){ job.hosts + job.servers / job.spare_servers, 1 };
        job.rails[job.workers + job.servers] = job.servers % job.spare_servers;
    }
    struct sim_opts opts = { .seed = 1,
                             .hosts = job.hosts + job.spare_hosts,
                             .nics = job.nics,
                             .gbps = 100,
                             .latency_ns = 5 * SV_NS_PER_US,
                             .limit_ns = 60 * SV_NS_PER_S,
                             .has_hollow_gpus = job.gpus == HOLLOW_GPUS };
    sim_run(&opts, launch, NULL);
}

/* Every kind, with the least of an all-reduce, an all-gather and an all-to-all. */
static void run_table(double sum, double gather, double exchange)
{
    const struct step steps[] = {
        { .kind = SV_ALL_REDUCE, .least = sum },
        { .kind = SV_ALL_REDUCE, .least = sum, .is_bfloat16 = true },
        { .kind = SV_ALL_GATHER, .least = gather },
        { .kind = SV_REDUCE_SCATTER, .least = gather },
        { .kind = SV_REDUCE_SCATTER, .least = gather, .is_bfloat16 = true },
        { .kind = SV_ALL_TO_ALL, .least = exchange },
        { .kind = SV_BROADCAST, .least = 1 },
        { .kind = SV_ALL_REDUCE, .scope = WITHIN_HOSTS },
        { .kind = SV_SEND, .least = job.ranks_on[0] == 1 },
    };
    job.nics = 1;
    job.bytes = 8 * SV_MIB;
    run_job(steps, SV_COUNT_OF(steps));
}

START_TEST(four_hosts_of_two_carry_the_least)
{
    job = (struct job){ .hosts = 4, .ranks_on = { 2 } };
    run_table(1.5, 0.75, 1.5);
}
END_TEST

START_TEST(two_hosts_of_four_carry_the_least)
{
    job = (struct job){ .hosts = 2, .ranks_on = { 4 } };
    run_table(1, 0.5, 2);
}
END_TEST

START_TEST(eight_hosts_of_one_carry_the_least)
{
    job = (struct job){ .hosts = 8, .ranks_on = { 1 } };
    run_table(1.75, 0.875, 0.875);
}
END_TEST

START_TEST(hosts_of_three_two_and_one_carry_the_least)
{
    job = (struct job){ .hosts = 3, .ranks_on = { 3, 2, 1 } };
    run_table(4.0 / 3, 5.0 / 6, 1.5);
}
END_TEST

START_TEST(two_spare_hosts_take_a_fifth_off_an_all_reduce)
{
    job = (struct job){ .hosts = 4, .ranks_on = { 2 }, .spare_hosts = 2, .spare_servers = 1 };
    run_table(1.2, 0.75, 1.5);
}
END_TEST

START_TEST(with_four_spare_hosts_an_all_reduce_carries_one_copy)
{
    job = (struct job){ .hosts = 4, .ranks_on = { 2 }, .spare_hosts = 4, .spare_servers = 1 };
    run_table(1, 0.75, 1.5);
}
END_TEST

/* A rank has a NIC to itself. Its blocks have about 16 KiB, where records weigh most. The first
 * operation also pays for opening the links. */
static void run_on_rails(int hosts, int rails, int spare_hosts, enum gpus gpus)
{
    int whole = hosts * hosts + spare_hosts * (hosts - 2), blocks = whole / (hosts - spare_hosts);
    double sum = 2.0 * hosts * (hosts - 1) / whole, gather = (hosts - 1.0) / hosts;
    const struct step steps[] = {
        { .kind = SV_ALL_REDUCE, .least = sum },        { .kind = SV_ALL_REDUCE, .least = sum },
        { .kind = SV_REDUCE_SCATTER, .least = gather }, { .kind = SV_ALL_GATHER, .least = gather },
        { .kind = SV_BROADCAST, .least = 1 },
    };
    job = (struct job){ .hosts = hosts,
                        .ranks_on = { rails },
                        .nics = rails,
                        .spare_hosts = spare_hosts,
                        .spare_servers = rails,
                        .bytes = (uint64_t)(blocks * rails) * 16 * SV_KIB,
                        .gpus = gpus };
    if (gpus == FULL_GPUS)
        job.bytes *= 4; /* their stages add rounds of records */
    if (gpus == HOLLOW_GPUS)
        job.bytes = 25 * SV_MIB; /* a bucket of DDP */
    run_job(steps, SV_COUNT_OF(steps));
    /* A link to each other rank of its rail, one from each, and one to each of its servers. */
    for (int host = 0; host < hosts; host++)
        for (int nic = 0; nic < rails; nic++)
            ck_assert_uint_le(sim_nic_counters(host, nic).links, 2 * (hosts - 1) + spare_hosts);
}

START_TEST(a_rank_talks_only_to_its_rail)
{
    run_on_rails(8, 8, 0, NO_GPUS);
}
END_TEST

START_TEST(a_rank_talks_only_to_the_servers_of_its_rail)
{
    run_on_rails(8, 4, 2, NO_GPUS);
}
END_TEST

START_TEST(a_gpu_talks_only_to_its_rail)
{
    run_on_rails(8, 8, 0, FULL_GPUS);
}
END_TEST

START_TEST(a_gpu_talks_only_to_the_servers_of_its_rail)
{
    run_on_rails(8, 4, 2, FULL_GPUS);
}
END_TEST

START_TEST(a_bucket_takes_few_nccl_calls)
{
    run_on_rails(4, 4, 0, HOLLOW_GPUS);
}
END_TEST

START_TEST(gpus_on_four_hosts_of_two_carry_the_least)
{
    job = (struct job){ .hosts = 4, .ranks_on = { 2 }, .gpus = FULL_GPUS };
    run_table(1.5, 0.75, 1.5);
}
END_TEST

START_TEST(gpus_on_hosts_of_three_two_and_one_carry_the_least)
{
    job = (struct job){ .hosts = 3, .ranks_on = { 3, 2, 1 }, .gpus = FULL_GPUS };
    run_table(4.0 / 3, 5.0 / 6, 1.5);
}
END_TEST

START_TEST(groups_of_one_rank_from_each_host_keep_to_their_rails)
{
    /* Each rail's group has N, so a host has four times the least of one. */
    const struct step steps[] = { { .kind = SV_ALL_REDUCE, .least = 4 * 1.2, .scope = OF_RAILS },
                                  { .kind = SV_BROADCAST, .least = 4, .scope = OF_RAILS } };
    job = (struct job){ .hosts = 4,
                        .ranks_on = { 4 },
                        .nics = 4,
                        .spare_hosts = 2,
                        .spare_servers = 4,
                        .bytes = SV_MIB + 4 };
    run_job(steps, SV_COUNT_OF(steps));
}
END_TEST

START_TEST(each_nic_of_64_hosts_of_8_carries_the_least)
{
    run_on_rails(64, 8, 0, NO_GPUS);
}
END_TEST

START_TEST(on_64_hosts_of_8_gpus_a_bucket_carries_the_least_in_few_nccl_calls)
{
    run_on_rails(64, 8, 0, HOLLOW_GPUS);
}
END_TEST

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--large") == 0)
        return SUITE_RUN("sim-routes", each_nic_of_64_hosts_of_8_carries_the_least,
                         on_64_hosts_of_8_gpus_a_bucket_carries_the_least_in_few_nccl_calls);
    return SUITE_RUN("sim-routes", four_hosts_of_two_carry_the_least,
                     two_hosts_of_four_carry_the_least, eight_hosts_of_one_carry_the_least,
                     hosts_of_three_two_and_one_carry_the_least,
                     two_spare_hosts_take_a_fifth_off_an_all_reduce,
                     with_four_spare_hosts_an_all_reduce_carries_one_copy,
                     a_rank_talks_only_to_its_rail, a_rank_talks_only_to_the_servers_of_its_rail,
                     a_gpu_talks_only_to_its_rail, a_gpu_talks_only_to_the_servers_of_its_rail,
                     a_bucket_takes_few_nccl_calls, gpus_on_four_hosts_of_two_carry_the_least,
                     gpus_on_hosts_of_three_two_and_one_carry_the_least,
                     groups_of_one_rank_from_each_host_keep_to_their_rails);
}
