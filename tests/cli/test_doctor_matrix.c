/* The doctor's schedule of links, and its outliers. */
#include "cli/doctor/matrix.h"
#include "tests/support/suite.h"

enum {
    MOST = 12,
    BOTH = SV_OUTLIER_LATENCY | SV_OUTLIER_BANDWIDTH,
};

struct row {
    const char *kind;
    double latency_us, gbytes_per_s;
    unsigned outliers;
};

static void assert_marks(const struct row *rows, size_t count)
{
    struct sv_matrix_cell cells[MOST] = { 0 };
    for (size_t i = 0; i < count; i++)
        cells[i] = (struct sv_matrix_cell){ .kind = rows[i].kind,
                                            .latency_us = rows[i].latency_us,
                                            .gbytes_per_s = rows[i].gbytes_per_s,
                                            .outliers = BOTH };
    assert_ok(sv_matrix_mark(cells, count));
    for (size_t i = 0; i < count; i++)
        ck_assert_msg(cells[i].outliers == rows[i].outliers, "link %zu has the marks %u, not %u", i,
                      cells[i].outliers, rows[i].outliers);
}

START_TEST(links_are_judged_against_their_own_kind)
{
    const struct row rows[] = {
        { "rdma", 5, 24, 0 },
        { "tcp", 60, 2, 0 },
        { "rdma", 5, 12, SV_OUTLIER_BANDWIDTH },
        { "rdma", 11, 24, SV_OUTLIER_LATENCY },
        { "tcp", 70, 2.2, 0 },
        { "rdma", 60, 2, BOTH },
        { "rdma", 4, 25, 0 },
        { "rdma", 5, 24, 0 },
        { "rdma", 10, 15, 0 },
        { "shm", 900, 0.1, 0 },
    };
    assert_marks(rows, SV_COUNT_OF(rows));
    assert_marks(rows, 0);
}
END_TEST

START_TEST(of_two_links_the_worse_is_marked)
{
    assert_marks((struct row[]){ { "shm", 9, 1, BOTH }, { "shm", 3, 8, 0 } }, 2);
}
END_TEST

START_TEST(one_fast_link_does_not_condemn_the_rest)
{
    assert_marks((struct row[]){ { "tcp", 50, 2, 0 }, { "tcp", 5, 20, 0 }, { "tcp", 55, 2, 0 } },
                 3);
}
END_TEST

static void assert_hosts_serve_one_worker(const struct sv_matrix_places *places,
                                          int turns[MOST][MOST], int turn)
{
    int users[MOST];
    memset(users, -1, sizeof users);
    for (int link = 0; link < places->workers * places->servers; link++) {
        int worker = link / places->servers, server = link % places->servers;
        int ends[] = { places->worker_hosts[worker], places->server_hosts[server] };
        for (int end = 0; end < 2 && turns[worker][server] == turn; end++) {
            ck_assert(users[ends[end]] < 0 || users[ends[end]] == worker);
            users[ends[end]] = worker;
        }
    }
}

/* Returns the count of turns. */
static int assert_schedule(const struct sv_matrix_places *places)
{
    int turns[MOST][MOST], counts[MOST] = { 0 };
    memset(turns, -1, sizeof turns);
    for (int worker = 0; worker < places->workers; worker++) {
        assert_ok(sv_matrix_schedule(places, worker, turns[worker], &counts[worker]));
        ck_assert_int_eq(counts[worker], counts[0]);
        for (int server = 0; server < places->servers; server++)
            ck_assert(turns[worker][server] >= 0 && turns[worker][server] < counts[0]);
    }
    for (int turn = 0; turn < counts[0]; turn++)
        assert_hosts_serve_one_worker(places, turns, turn);
    return counts[0];
}

START_TEST(every_link_has_a_turn_with_both_hosts_to_itself)
{
    uint64_t state = 5;
    for (int trial = 0; trial < 200; trial++) {
        int hosts[2 * MOST];
        struct sv_matrix_places places = { .worker_hosts = hosts, .server_hosts = hosts + MOST };
        places.hosts = 1 + (int)(random_next(&state) % 7);
        places.workers = 1 + (int)(random_next(&state) % MOST);
        places.servers = (int)(random_next(&state) % MOST);
        for (int i = 0; i < 2 * MOST; i++)
            hosts[i] = (int)(random_next(&state) % (uint64_t)places.hosts);
        assert_schedule(&places);
    }
}
END_TEST

START_TEST(turns_grow_with_the_hosts_and_not_with_the_links)
{
    int hosts[MOST];
    for (int i = 0; i < MOST; i++)
        hosts[i] = i;
    ck_assert_int_eq(assert_schedule(&(struct sv_matrix_places){ MOST, MOST, MOST, hosts, hosts }),
                     2 * MOST);
}
END_TEST

int main(void)
{
    return SUITE_RUN("doctor-matrix", links_are_judged_against_their_own_kind,
                     of_two_links_the_worse_is_marked, one_fast_link_does_not_condemn_the_rest,
                     every_link_has_a_turn_with_both_hosts_to_itself,
                     turns_grow_with_the_hosts_and_not_with_the_links);
}
