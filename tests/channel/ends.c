/* Driving and checking the ends of test channels. */
#include "tests/channel/ends.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    PLACED_KEYS = TRAFFIC_KEYS - 1,
    GUARD_BYTES = 64, /* of poison after a tensor in its place */
    OUTBOX = 1,
    INBOX = 2,
};

bool in_guest(void)
{
    return strcmp(job_van, "rdma") == 0;
}

uint64_t short_ms(void)
{
    return in_guest() ? 3000 : 1000;
}

struct sv_channel_opts small_opts(int depth)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = depth;
    opts.request_bytes = SMALL_REQUEST_BYTES;
    opts.answer_bytes = SMALL_ANSWER_BYTES;
    return opts;
}

struct sv_channel *worker_channel(struct worker *worker, const char *name,
                                  struct sv_channel_opts opts)
{
    struct sv_channel *channel;
    assert_ok(sv_channel_open(worker->node, name, &opts, &channel));
    return channel;
}

struct sv_channel *server_channel(struct server *server, const char *name,
                                  struct sv_channel_opts opts)
{
    struct sv_channel *channel;
    assert_ok(sv_server_channel_open(server->server, name, &opts, &channel));
    return channel;
}

struct sv_parcel byte_parcel(uint64_t key, int peer, const void *data, uint64_t bytes)
{
    return (struct sv_parcel){ key, peer, SV_UINT8, 1, { bytes }, (void *)data };
}

void assert_poisoned(const void *data, uint64_t bytes)
{
    for (uint64_t at = 0; at < bytes; at++)
        if (((const unsigned char *)data)[at] != POISON)
            ck_abort_msg("byte %zu of %zu that nothing should touch was written", (size_t)at,
                         (size_t)bytes);
}

int call_with(struct sv_channel *channel, int slot, const char *word)
{
    struct sv_parcel parcel = byte_parcel(WORD_KEY, SV_EVERY, word, strlen(word) + 1);
    return sv_channel_call(channel, slot, &parcel, 1, NULL, 0, SV_NO_STREAM);
}

int answer_with(struct sv_channel *channel, int slot, int worker, const char *word)
{
    struct sv_parcel parcel = byte_parcel(WORD_KEY, worker, word, strlen(word) + 1);
    return sv_channel_answer(channel, slot, worker, &parcel, 1, SV_NO_STREAM);
}

void assert_got(struct sv_channel *channel, int slot, int peer, const char *word)
{
    const struct sv_parcel *parcels;
    size_t count;
    assert_ok(sv_channel_received(channel, slot, peer, &parcels, &count));
    ck_assert_uint_eq(count, 1);
    ck_assert_uint_eq(parcels[0].key, WORD_KEY);
    ck_assert_int_eq(parcels[0].peer, peer);
    ck_assert_uint_eq(parcels[0].shape[0], strlen(word) + 1);
    ck_assert_str_eq(parcels[0].data, word);
}

void ping(struct sv_channel *channel, int server)
{
    assert_ok(call_with(channel, 0, "ping"));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_got(channel, 0, server, "pong");
}

void pong(struct sv_channel *channel, int worker)
{
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_got(channel, 0, worker, "ping");
    assert_ok(answer_with(channel, 0, SV_EVERY, "pong"));
}

void assert_wait_fails(struct sv_channel *channel, int slot, int status, enum sv_role role,
                       int rank)
{
    char peer[32];
    snprintf(peer, sizeof(peer), "%s %d", sv_role_name(role), rank);
    assert_fails(sv_channel_wait(channel, slot, SV_WAIT_DEFAULT), status, peer);
    assert_blames(role, rank);
    assert_fails(sv_channel_status(channel), status, peer);
    assert_blames(role, rank);
}

void assert_call_fails(struct sv_channel *channel, int status, enum sv_role role, int rank)
{
    int called = call_with(channel, 0, "ping");
    ck_assert_msg(called == SV_OK || called == status, "%s", sv_last_error());
    assert_wait_fails(channel, 0, status, role, rank);
    assert_fails(call_with(channel, 0, "ping"), status, "");
    assert_blames(role, rank);
}

void close_after_workers(struct sv_channel *channel)
{
    int slot, worker;
    assert_fails(sv_channel_wait_any(channel, SV_WAIT_DEFAULT, &slot, &worker), SV_ECLOSED,
                 "no worker");
    assert_ok(sv_channel_close(channel));
}

static enum sv_role role_of(const struct end *end)
{
    return end->node != NULL ? SV_ROLE_WORKER : SV_ROLE_SERVER;
}

static uint64_t slice_bytes(const struct end *end)
{
    const struct traffic *traffic = &end->plan.traffic;
    return end->node != NULL ? traffic->answer_bytes : traffic->request_bytes;
}

static char *slice_of(const struct end *end, int slot, int key_index, int peer)
{
    return end->slots[slot].inbox + (uint64_t)(key_index * end->peers + peer) * slice_bytes(end);
}

static struct sv_place place_of(const struct end *end, int slot, int key_index, int peer)
{
    return (struct sv_place){ traffic_key(&end->plan.traffic, key_index), peer,
                              slice_of(end, slot, key_index, peer == SV_EVERY ? 0 : peer),
                              slice_bytes(end) };
}

static bool has_place(const struct end *end, const struct message *message, size_t index)
{
    return !end->plan.no_places && message->contents[index].key_index < PLACED_KEYS &&
           (end->server != NULL || message->route.call % 3 != 0);
}

static bool from_malloc(const struct end *end, int slot, int box)
{
    return ((end->rank + slot) & box) != 0;
}

static char *allocate(const struct end *end, int slot, int box, uint64_t bytes)
{
    void *data = NULL;
    if (from_malloc(end, slot, box))
        data = malloc(bytes);
    else if (end->node != NULL)
        assert_ok(sv_alloc(end->node, SV_MEMORY_HOST, bytes, &data));
    else
        assert_ok(sv_server_alloc(end->server, SV_MEMORY_HOST, bytes, &data));
    ck_assert_ptr_nonnull(data);
    return data;
}

static void release(const struct end *end, int slot, int box, void *data)
{
    if (from_malloc(end, slot, box))
        free(data);
    else if (end->node != NULL)
        assert_ok(sv_free(end->node, data));
    else
        assert_ok(sv_server_free(end->server, data));
}

/* What that peer sends next. */
static struct message expected(const struct end *end, int slot, int peer)
{
    struct route route = { end->node != NULL ? SV_ROLE_SERVER : SV_ROLE_WORKER, peer, end->rank,
                           slot, end->slots[slot].calls[peer] + 1 };
    return traffic_message(&end->plan.traffic, route);
}

static uint64_t guard_bytes(const struct end *end, const struct content *content)
{
    return sv_min(GUARD_BYTES, slice_bytes(end) - content->bytes);
}

static void poison_guards(const struct end *end, const struct message *message)
{
    for (size_t i = 0; i < message->count; i++) {
        const struct content *content = &message->contents[i];
        if (has_place(end, message, i))
            memset(slice_of(end, message->route.slot, content->key_index, message->route.from) +
                       content->bytes,
                   POISON, guard_bytes(end, content));
    }
}

static void await_request(const struct end *end, int slot, int worker)
{
    struct message next = expected(end, slot, worker);
    poison_guards(end, &next);
}

static void check_received(struct end *end, int slot, int peer)
{
    struct message message = expected(end, slot, peer);
    const struct sv_parcel *parcels;
    size_t count;
    must(sv_channel_received(end->channel, slot, peer, &parcels, &count));
    traffic_check_parcels(&message, parcels, count);
    for (size_t i = 0; i < count; i++) {
        const struct content *content = &message.contents[i];
        if (has_place(end, &message, i)) {
            char *place = slice_of(end, slot, content->key_index, peer);
            if (parcels[i].data != place)
                ck_abort_msg("a tensor is at %p, and its place at %p", parcels[i].data, place);
            assert_poisoned(place + content->bytes, guard_bytes(end, content));
        } else if ((uintptr_t)parcels[i].data % 256 != 0) {
            ck_abort_msg("a tensor without a place is at %p", parcels[i].data);
        }
        traffic_check_tensor(&message, i, parcels[i].data);
    }
    end->slots[slot].calls[peer]++;
}

static struct sv_channel_opts prepare(struct end *end)
{
    for (int slot = 0; slot < END_DEPTH; slot++) {
        end->slots[slot].outbox = allocate(
            end, slot, OUTBOX, traffic_image_bytes(&end->plan.traffic, role_of(end), end->peers));
        end->slots[slot].inbox =
            allocate(end, slot, INBOX, (uint64_t)(PLACED_KEYS * end->peers) * slice_bytes(end));
    }
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = END_DEPTH;
    opts.request_bytes = end->plan.traffic.request_bytes;
    opts.answer_bytes = end->plan.traffic.answer_bytes;
    opts.spin_us = end->plan.spin_us;
    return opts;
}

struct end end_of_worker(struct worker *worker, struct end_plan plan)
{
    struct end end = { .plan = plan,
                       .node = worker->node,
                       .rank = sv_node_rank(worker->node),
                       .peers = sv_node_servers(worker->node) };
    end.channel = worker_channel(worker, plan.name, prepare(&end));
    return end;
}

struct end end_of_server(struct server *server, struct end_plan plan)
{
    struct end end = { .plan = plan,
                       .server = server->server,
                       .rank = sv_server_rank(server->server),
                       .peers = sv_server_workers(server->server) };
    struct sv_channel_opts opts = prepare(&end);
    struct sv_place places[END_DEPTH * PLACED_KEYS];
    for (int slot = 0; slot < END_DEPTH; slot++) {
        for (int key_index = 0; key_index < PLACED_KEYS; key_index++)
            places[slot * PLACED_KEYS + key_index] = place_of(&end, slot, key_index, SV_EVERY);
        for (int worker = 0; worker < end.peers; worker++)
            await_request(&end, slot, worker);
    }
    if (!plan.no_places) {
        opts.places = places;
        opts.place_count = PLACED_KEYS;
    }
    end.channel = server_channel(server, plan.name, opts);
    return end;
}

void end_close(struct end *end)
{
    assert_ok(sv_channel_close(end->channel));
    for (int slot = 0; slot < END_DEPTH; slot++) {
        release(end, slot, OUTBOX, end->slots[slot].outbox);
        release(end, slot, INBOX, end->slots[slot].inbox);
    }
}

void end_call(struct end *end, int slot)
{
    bool wanted[PLACED_KEYS][JOB_MAX_MEMBERS] = { 0 };
    int senders[PLACED_KEYS] = { 0 };
    for (int server = 0; server < end->peers; server++) {
        struct message answer = expected(end, slot, server);
        poison_guards(end, &answer);
        for (size_t i = 0; i < answer.count; i++) {
            if (!has_place(end, &answer, i))
                continue;
            wanted[answer.contents[i].key_index][server] = true;
            senders[answer.contents[i].key_index]++;
        }
    }
    struct sv_place places[PLACED_KEYS * JOB_MAX_MEMBERS];
    size_t count = 0;
    for (int key_index = 0; key_index < PLACED_KEYS; key_index++) {
        if (senders[key_index] == end->peers) {
            places[count++] = place_of(end, slot, key_index, SV_EVERY);
            continue;
        }
        for (int server = 0; server < end->peers; server++)
            if (wanted[key_index][server])
                places[count++] = place_of(end, slot, key_index, server);
    }
    struct end_slot *state = &end->slots[slot];
    struct route route = { SV_ROLE_WORKER, end->rank, SV_EVERY, slot, state->calls[0] + 1 };
    struct mailing mailing;
    traffic_compose(&end->plan.traffic, route, end->peers, state->outbox, state->outbox, &mailing);
    must(sv_channel_call(end->channel, slot, mailing.parcels, mailing.count, places, count,
                         SV_NO_STREAM));
}

void end_collect(struct end *end, int slot)
{
    must(sv_channel_wait(end->channel, slot, SV_WAIT_DEFAULT));
    for (int server = 0; server < end->peers; server++)
        check_received(end, slot, server);
}

void end_run_calls(struct end *end, uint64_t rounds)
{
    for (uint64_t round = 0; round <= rounds; round++) {
        for (int slot = 0; slot < END_DEPTH; slot++) {
            if (round > 0)
                end_collect(end, slot);
            if (round < rounds)
                end_call(end, slot);
        }
    }
}

static void answer(struct end *end, int slot, int worker)
{
    int first = worker == SV_EVERY ? 0 : worker;
    struct end_slot *state = &end->slots[slot];
    struct route route = { SV_ROLE_SERVER, end->rank, worker, slot, state->calls[first] };
    char *outbox = state->outbox + traffic_image_bytes(&end->plan.traffic, SV_ROLE_SERVER, first);
    struct mailing mailing;
    traffic_compose(&end->plan.traffic, route, end->peers, outbox, outbox, &mailing);
    must(sv_channel_answer(end->channel, slot, worker, mailing.parcels, mailing.count,
                           SV_NO_STREAM));
}

void end_serve_batch(struct end *end, int slot)
{
    must(sv_channel_wait(end->channel, slot, SV_WAIT_DEFAULT));
    for (int worker = 0; worker < end->peers; worker++) {
        check_received(end, slot, worker);
        await_request(end, slot, worker);
    }
    if (end->slots[slot].calls[0] % 4 != 0) {
        answer(end, slot, SV_EVERY);
        return;
    }
    for (int worker = end->peers - 1; worker >= 0; worker--)
        answer(end, slot, worker);
}

void end_run_batches(struct end *end, uint64_t rounds)
{
    for (uint64_t i = 0; i < rounds * END_DEPTH; i++)
        end_serve_batch(end, (int)(i % END_DEPTH));
}

int end_serve_any(struct end *end)
{
    int slot, worker;
    int status = sv_channel_wait_any(end->channel, SV_WAIT_DEFAULT, &slot, &worker);
    if (status != SV_OK)
        return status;
    check_received(end, slot, worker);
    await_request(end, slot, worker);
    answer(end, slot, worker);
    return SV_OK;
}
