/* Only holders of the job secret get in. */
#include <stdio.h>
#include <unistd.h>

#include <zmq.h>

#include "ps/control/wire/wire.h"
#include "tests/control/rig.h"

START_TEST(a_wrong_or_missing_secret_is_refused_and_the_job_goes_on)
{
    struct sv_node_opts opts = rig_opts(2, 0), wrong = opts;
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    const char *const secrets[] = { "barley", NULL };
    for (int i = 0; i < 2; i++) {
        wrong.secret = secrets[i];
        struct member *member = member_start(&wrong, SV_ROLE_WORKER, 0);
        assert_fails(member_finish(member), SV_EAUTH, i == 0 ? "is wrong" : "is not set");
        ck_assert_ptr_null(strstr(sv_last_error(), "barley"));
        member_close(member);
    }
    struct member *members[2];
    members_join(&opts, members);
    rig_finish(scheduler, members, 2);
}
END_TEST

/* How a handshake ends for a client that knows the scheduler's public key, and has own. */
static enum sv_socket_event handshake(const struct sv_settings *settings,
                                      const struct sv_key_pair *own)
{
    struct sv_key_pair scheduler;
    sv_key_pair_derive(settings, SV_ROLE_SCHEDULER, &scheduler);
    struct sv_socket client = { .context = zmq_ctx_new() };
    client.data = zmq_socket(client.context, ZMQ_DEALER);
    client.monitor = zmq_socket(client.context, ZMQ_PAIR);
    const int events = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED;
    ck_assert_int_eq(zmq_socket_monitor(client.data, "inproc://events", events), 0);
    ck_assert_int_eq(zmq_connect(client.monitor, "inproc://events"), 0);
    if (own != NULL) {
        zmq_setsockopt(client.data, ZMQ_CURVE_SERVERKEY, scheduler.public_key, 32);
        zmq_setsockopt(client.data, ZMQ_CURVE_PUBLICKEY, own->public_key, 32);
        zmq_setsockopt(client.data, ZMQ_CURVE_SECRETKEY, own->secret_key, 32);
    }
    char endpoint[64];
    snprintf(endpoint, sizeof(endpoint), "tcp://127.0.0.1:%u", settings->scheduler_port);
    ck_assert_int_eq(zmq_connect(client.data, endpoint), 0);
    sv_socket_wait(&client, -1, RIG_LONG_MS * SV_NS_PER_MS);
    enum sv_socket_event event = sv_socket_event(&client, &(int){ 0 });
    sv_socket_close(&client);
    return event;
}

START_TEST(the_scheduler_admits_the_members_key_alone)
{
    struct sv_node_opts opts = rig_opts(1, 0);
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    struct sv_settings settings;
    assert_ok(sv_settings_read(&opts, SV_ROLE_WORKER, &settings));
    struct sv_key_pair right, other;
    sv_key_pair_derive(&settings, SV_ROLE_WORKER, &right);
    crypto_box_keypair(other.public_key, other.secret_key);
    ck_assert_int_eq(handshake(&settings, &other), SV_SOCKET_CLOSED);
    ck_assert_int_eq(handshake(&settings, NULL), SV_SOCKET_CLOSED);
    ck_assert_int_eq(handshake(&settings, &right), SV_SOCKET_ADMITTED);
    sv_scheduler_close(scheduler);
}
END_TEST

START_TEST(a_forwarder_that_hangs_up_is_not_taken_for_a_wrong_secret)
{
    struct sv_node_opts opts = rig_opts(1, 0);
    struct sv_settings settings;
    struct sv_address address;
    assert_ok(sv_settings_read(&opts, SV_ROLE_WORKER, &settings));
    assert_ok(sv_address_resolve(&settings, &address));
    int forwarder = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    ck_assert_int_ge(forwarder, 0);
    ck_assert_int_eq(setsockopt(forwarder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), 0);
    ck_assert_int_eq(bind(forwarder, &address.any, sizeof(address.v4)), 0);
    ck_assert_int_eq(listen(forwarder, 8), 0);

    struct member *member = member_start(&opts, SV_ROLE_WORKER, 0);
    for (int i = 0; i < 6; i++)
        ck_assert_int_eq(close(accept(forwarder, NULL, NULL)), 0);
    close(forwarder);
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    assert_ok(member_finish(member));
    member_close(member);
    sv_scheduler_close(scheduler);
}
END_TEST

START_TEST(the_default_secret_is_for_loopback_alone)
{
    struct sv_node_opts opts = rig_opts(1, 0);
    opts.secret = NULL;
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    struct member *member;
    members_join(&opts, &member);
    char host[SV_SETTING_BYTES];
    assert_ok(sv_control_local_host(&member->settings, host));
    ck_assert_str_eq(host, "127.0.0.1");
    member_close(member);
    sv_scheduler_close(scheduler);

    const char *const everywhere[] = { "0.0.0.0:0", "*:0", "[::]:0" };
    for (size_t i = 0; i < SV_COUNT_OF(everywhere); i++) {
        opts.scheduler = everywhere[i];
        assert_fails(sv_scheduler_open(&opts, &scheduler), SV_EAUTH, "SHARDVAN_SECRET");
    }
}
END_TEST

int main(void)
{
    return SUITE_RUN("secret", a_wrong_or_missing_secret_is_refused_and_the_job_goes_on,
                     the_scheduler_admits_the_members_key_alone,
                     a_forwarder_that_hangs_up_is_not_taken_for_a_wrong_secret,
                     the_default_secret_is_for_loopback_alone);
}
