/* GPU channels that echo one tensor, and what a test can assert of their streams. */
#ifndef SV_TESTS_CHANNEL_GPU_LANE_H
#define SV_TESTS_CHANNEL_GPU_LANE_H

#include "tests/channel/gpu_member.h"

enum {
    KEY = 7,
    BYTES = 100000,
    PIECES = 4,        /* of BYTES, in each buffer */
    SETTLE_US = 50000, /* in which a stream that is free would have moved on */
    BACKGROUND = 999,  /* the seed of bytes that nothing should touch */
};

/* One end of a channel between one worker and the servers from rank 0 up. Slot i of a server
 * receives into piece i of `in`; a worker gets server i's answer there. */
struct lane {
    struct member *member;
    struct sv_channel *channel;
    void *stream, *graph;
    char *out, *in, *image;
    uint32_t *passed; /* set behind the work that a test expects to be held */
    int worker, servers;
};

struct sv_parcel lane_parcel(void *data, uint64_t bytes);
struct sv_place lane_place(void *data, uint64_t bytes);

int lane_open_channel(struct lane *lane, const char *name, char *places);
struct lane lane_open(struct member *member, const char *name, int worker, int servers);
struct lane lane_begin_pair(struct member *member, const char *scene);
void lane_close(struct lane *lane);
void lane_end_pair(struct lane *lane);

void lane_fill(struct lane *lane, char *piece, uint64_t seed);

/* The piece begins with so many bytes of this seed, and has the background after them. */
void lane_check(struct lane *lane, const char *piece, uint64_t bytes, uint64_t seed);

int lane_call(struct lane *lane, struct sv_parcel parcel, struct sv_place place);
int lane_answer(struct lane *lane, struct sv_parcel parcel);
void lane_wait_on_stream(struct lane *lane, int slot);
void lane_echo(struct lane *lane, uint64_t bytes);

/* Put one round trip on the stream: as a replay, if the lane has a graph. */
void lane_step(struct lane *lane);

void lane_capture_step(struct lane *lane);
void lane_finish(struct lane *lane);
void lane_check_round_trips(struct lane *lane, int count);

void assert_held(struct lane *lane);

/* After assert_held. Nothing here calls the library, whose own thread must do the releasing. */
void assert_released(struct lane *lane);

void assert_gpu_works(struct lane *lane);

#endif
