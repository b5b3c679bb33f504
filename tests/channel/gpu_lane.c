/* Driving and checking a lane. */
#include "tests/channel/gpu_lane.h"

#include <stdio.h>
#include <unistd.h>

#include "src/kernels/reduce.h"

enum {
    RELEASE_LIMIT_MS = 2000
};

struct sv_parcel lane_parcel(void *data, uint64_t bytes)
{
    return (struct sv_parcel){ KEY, SV_EVERY, SV_UINT8, 1, { bytes }, data };
}

struct sv_place lane_place(void *data, uint64_t bytes)
{
    return (struct sv_place){ KEY, SV_EVERY, data, bytes };
}

int lane_open_channel(struct lane *lane, const char *name, char *places)
{
    const struct sv_place slots[] = { lane_place(places, BYTES),
                                      lane_place(places + BYTES, BYTES) };
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = SV_COUNT_OF(slots);
    opts.request_bytes = opts.answer_bytes = BYTES;
    opts.workers = &lane->worker;
    opts.worker_count = 1;
    opts.servers = (const int[]){ 0, 1 };
    opts.server_count = lane->servers;
    if (!member_works(lane->member)) {
        opts.places = slots;
        opts.place_count = 1;
    }
    return member_open(lane->member, name, opts, &lane->channel);
}

struct lane lane_open(struct member *member, const char *name, int worker, int servers)
{
    struct lane lane = {
        .member = member,
        .stream = member->stream,
        .out = member_alloc(member, false, PIECES * BYTES),
        .in = member_alloc(member, false, PIECES * BYTES),
        .image = member_alloc_image(member, BYTES),
        .passed = member_alloc_image(member, sizeof(uint32_t)),
        .worker = worker,
        .servers = servers,
    };
    must(lane_open_channel(&lane, name, lane.in));
    return lane;
}

struct lane lane_begin_pair(struct member *member, const char *scene)
{
    member_begin(member, scene);
    member_meet(member);
    return lane_open(member, scene, 0, 1);
}

void lane_close(struct lane *lane)
{
    struct member *member = lane->member;
    must(sv_channel_close(lane->channel));
    member->rig.ops->graph_close(member->rig.gpu, lane->graph);
    member_free(member, false, lane->out);
    member_free(member, false, lane->in);
    member_free_image(member, lane->image);
    member_free_image(member, lane->passed);
}

void lane_end_pair(struct lane *lane)
{
    member_meet(lane->member);
    lane_close(lane);
}

void lane_fill(struct lane *lane, char *piece, uint64_t seed)
{
    pattern_write(lane->image, BYTES, seed);
    rig_copy(&lane->member->rig, piece, lane->image, BYTES);
}

void lane_check(struct lane *lane, const char *piece, uint64_t bytes, uint64_t seed)
{
    rig_copy(&lane->member->rig, lane->image, piece, BYTES);
    uint64_t at = pattern_match(lane->image, bytes, seed);
    if (at == bytes) {
        pattern_write(lane->image, bytes, BACKGROUND);
        at = pattern_match(lane->image, BYTES, BACKGROUND);
    }
    ck_assert_msg(at == BYTES, "%s %d: byte %ju is wrong, where %ju of seed %ju should have come",
                  sv_role_name(lane->member->role), lane->member->rank, (uintmax_t)at,
                  (uintmax_t)bytes, (uintmax_t)seed);
}

int lane_call(struct lane *lane, struct sv_parcel parcel, struct sv_place place)
{
    return sv_channel_call(lane->channel, 0, &parcel, 1, &place, 1, lane->stream);
}

int lane_answer(struct lane *lane, struct sv_parcel parcel)
{
    return sv_channel_answer(lane->channel, 0, SV_EVERY, &parcel, 1, lane->stream);
}

void lane_wait_on_stream(struct lane *lane, int slot)
{
    must(sv_channel_wait_stream(lane->channel, slot, lane->stream));
}

void lane_echo(struct lane *lane, uint64_t bytes)
{
    member_copy(lane->member, lane->stream, lane->out, lane->in, bytes);
    must(lane_answer(lane, lane_parcel(lane->out, bytes)));
}

void lane_step(struct lane *lane)
{
    struct rig *rig = &lane->member->rig;
    if (lane->graph != NULL) {
        must(rig->ops->graph_launch(rig->gpu, lane->graph, lane->stream));
    } else if (member_works(lane->member)) {
        must(lane_call(lane, lane_parcel(lane->out, BYTES), lane_place(lane->in, BYTES)));
        lane_wait_on_stream(lane, 0);
    } else {
        lane_wait_on_stream(lane, 0);
        lane_echo(lane, BYTES);
    }
}

void lane_capture_step(struct lane *lane)
{
    struct rig *rig = &lane->member->rig;
    must(rig->ops->capture_begin(rig->gpu, lane->stream));
    lane_step(lane);
    must(rig->ops->capture_end(rig->gpu, lane->stream, &lane->graph));
}

void lane_finish(struct lane *lane)
{
    member_sync(lane->member, lane->stream);
    must(sv_channel_status(lane->channel));
}

void lane_check_round_trips(struct lane *lane, int count)
{
    const bool works = member_works(lane->member);
    for (int seed = 1; seed <= count; seed++) {
        if (works)
            lane_fill(lane, lane->out, seed);
        lane_step(lane);
        lane_finish(lane);
        for (int server = 0; server < lane->servers && works; server++)
            lane_check(lane, lane->in + server * BYTES, BYTES, seed);
    }
}

void assert_held(struct lane *lane)
{
    struct rig *rig = &lane->member->rig;
    must(rig->ops->stream_set_flag(rig->gpu, lane->stream, lane->passed, 1));
    usleep(SETTLE_US);
    must(sv_channel_status(lane->channel));
    ck_assert_msg(__atomic_load_n(lane->passed, __ATOMIC_ACQUIRE) == 0,
                  "the stream of %s %d did not wait", sv_role_name(lane->member->role),
                  lane->member->rank);
}

void assert_released(struct lane *lane)
{
    uint64_t begun_ns = sv_now_ns();
    rig_await_flag(lane->passed, 1);
    uint64_t waited_ms = (sv_now_ns() - begun_ns) / SV_NS_PER_MS;
    printf("          a stream was released after %ju ms\n", (uintmax_t)waited_ms);
    fflush(stdout);
    ck_assert_uint_le(waited_ms, RELEASE_LIMIT_MS);
}

void assert_gpu_works(struct lane *lane)
{
    struct rig *rig = &lane->member->rig;
    char *from = lane->out + (PIECES - 1) * BYTES, *to = lane->in + (PIECES - 1) * BYTES;
    const struct sv_operand in = { from, 0, SV_UINT8 }, out = { to, 0, SV_UINT8 };
    const struct sv_reduction copy = sv_conversion(&in, &out, BYTES);
    uint64_t seed = (uint64_t)lane->servers + 100;
    lane_fill(lane, from, seed);
    must(rig->gpu->ops->reduce(rig->gpu, lane->stream, &copy));
    must(rig->ops->sync(rig->gpu));
    lane_check(lane, to, BYTES, seed);
}
