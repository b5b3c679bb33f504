/* The scheduler refuses what is past its limits, and goes on. */

#include <zmq.h>

#include "ps/control/scheduler/scheduler.h"
#include "ps/control/wire/wire.h"
#include "tests/control/rig.h"

const struct sv_job_limits sv_job_limits = { .claims = 3,
                                             .table_bytes = 2 * SV_ENTRY_OVERHEAD_BYTES + 1000 };

static struct sv_scheduler *scheduler;
static struct member *members[2];
static char large[SV_WIRE_MAX_BYTES + 1024];

static struct sv_control *start(void)
{
    struct sv_node_opts opts = rig_opts(1, 1);
    scheduler = rig_scheduler(&opts);
    members_join(&opts, members);
    return members[0]->control;
}

static void stop(void)
{
    rig_finish(scheduler, members, 2);
}

static int claim(struct sv_control *control, enum sv_claim_kind kind, const char *name,
                 size_t spec_bytes)
{
    struct sv_claim request = {
        .kind = kind, .name = name, .definition = "any", .spec = large, .spec_bytes = spec_bytes
    };
    return sv_control_claim(control, &request, &(struct sv_grant){ 0 });
}

START_TEST(tensors_sets_and_groups_count_together_and_known_names_still_open)
{
    struct sv_control *control = start();
    for (enum sv_claim_kind kind = SV_CLAIM_TENSOR; kind <= SV_CLAIM_GROUP; kind++)
        assert_ok(claim(control, kind, "first", 0));
    for (enum sv_claim_kind kind = SV_CLAIM_TENSOR; kind <= SV_CLAIM_GROUP; kind++) {
        assert_fails(claim(control, kind, "second", 0), SV_ENOMEM, "3 tensors, sets and groups");
        assert_ok(claim(control, kind, "first", 0));
    }
    stop();
}
END_TEST

START_TEST(a_name_and_a_request_have_a_largest_size)
{
    struct sv_control *control = start();
    memset(large, 'n', SV_MAX_NAME_BYTES + 1);
    assert_fails(claim(control, SV_CLAIM_TENSOR, large, 0), SV_EINVAL, "at most 1024 bytes");
    assert_ok(claim(control, SV_CLAIM_TENSOR, large + 1, 0));
    assert_fails(claim(control, SV_CLAIM_TENSOR, "t", SV_WIRE_MAX_BYTES), SV_EINVAL,
                 "takes at most 1048576");
    stop();
}
END_TEST

START_TEST(a_full_table_keeps_its_values_and_takes_smaller_ones)
{
    struct sv_control *control = start();
    assert_ok(sv_control_put(control, "a", large, 600));
    assert_fails(sv_control_put(control, "b", large, 600), SV_ENOMEM, "table is full");
    assert_fails(sv_control_put(control, "a", large, 2000), SV_ENOMEM, "table is full");
    size_t bytes;
    assert_ok(sv_control_get(control, "a", large, sizeof(large), &bytes));
    ck_assert_uint_eq(bytes, 600);
    assert_ok(sv_control_put(control, "a", large, 3));
    assert_ok(sv_control_put(control, "b", large, 600));
    assert_fails(sv_control_put(control, "c", NULL, 0), SV_ENOMEM, "table is full");
    stop();
}
END_TEST

START_TEST(a_connection_that_sends_too_much_at_once_is_closed)
{
    start();
    struct sv_address address;
    struct sv_socket socket = { 0 };
    assert_ok(sv_address_resolve(&members[0]->settings, &address));
    assert_ok(sv_socket_connect(&socket, &members[0]->settings, &address));
    ck_assert_int_eq(zmq_send(socket.data, large, sizeof(large), 0), sizeof(large));
    while (sv_socket_event(&socket, &(int){ 0 }) != SV_SOCKET_CLOSED) {
        ck_assert_msg(zmq_recv(socket.data, large, 1, ZMQ_DONTWAIT) < 0, "it was answered");
        sv_socket_wait(&socket, -1, RIG_LONG_MS * SV_NS_PER_MS);
    }
    sv_socket_close(&socket);
    stop();
}
END_TEST

int main(void)
{
    return SUITE_RUN("limits", tensors_sets_and_groups_count_together_and_known_names_still_open,
                     a_name_and_a_request_have_a_largest_size,
                     a_full_table_keeps_its_values_and_takes_smaller_ones,
                     a_connection_that_sends_too_much_at_once_is_closed);
}
