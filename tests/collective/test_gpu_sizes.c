/* Collectives on GPU memory that are larger than the rooms and the ring that they pass through. */
#include "ps/collective/pipeline.h"
#include "tests/collective/placements.h"

#define RING_FILLING_BYTES                                                                         \
    (7 * SV_MIB) /* for each member: more segments than the ring has slots                         \
                  */

/* Inside a host, each pair then needs one more turn than a room has slots. */
static uint64_t count_for(enum sv_collective_kind kind, int size)
{
    bool is_on_one_host = strspn(placement->hosts, "A") == (size_t)size;
    bool is_cut_in_parts = kind == SV_ALL_REDUCE || kind == SV_BROADCAST;
    uint64_t bytes = !is_on_one_host   ? RING_FILLING_BYTES
                     : is_cut_in_parts ? SV_ROOM_BYTES
                                       : SV_ROOM_BYTES / (uint64_t)size;
    return bytes / sizeof(int64_t) + 1001;
}

/* Worker 0 replays each kind, so its many launches are in a graph too. */
static void every_kind_may_outgrow_the_rooms_and_the_ring(struct worker *worker,
                                                          const struct team *team)
{
    for (enum sv_collective_kind kind = 0; kind < GPU_KINDS; kind++) {
        if (strcmp(placement->name, "one_host_with_nccl") == 0 &&
            sv_recipe_of(kind)->in != SV_TERMS)
            continue; /* NCCL takes it whole */
        struct exercise call = { .seed = kind,
                                 .kind = kind,
                                 .dtype = SV_INT64,
                                 .peer = (int)kind % team->size,
                                 .count = count_for(kind, team->size),
                                 .in_place = worker->rank != 1 };
        exercise_open(worker, team, &call);
        if (worker->rank == 0) {
            void *graph = exercises_capture(worker, team, &call, 1);
            graph_launch(worker, graph);
            stream_sync(worker, worker->stream);
            graph_close(worker, graph);
        } else {
            exercise_post(team, &call);
        }
        exercise_finish(worker, &call);
    }
}

static void run_checks(void)
{
    static const struct check checks[] = {
        CHECK(every_kind_may_outgrow_the_rooms_and_the_ring),
        { 0 },
    };
    if (placement->takes_large_calls)
        checks_run(placement_plan(), checks);
}

int main(int argc, char **argv)
{
    return placements_run(argc, argv, "large collectives on GPUs", run_checks);
}
