/* MPI_Allreduce, timed as `shardvan bench sync` is: after a barrier, from the last rank's start
 * to the last rank's end, on the host's monotonic clock. MPI aborts on its own errors. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/peers/work.h"
#include "src/base/util.h"

static float *allocate(size_t count)
{
    float *data = malloc(count * sizeof(float));
    if (data == NULL) {
        perror("mpi_allreduce: malloc");
        exit(EXIT_FAILURE);
    }
    return data;
}

int main(int argc, char **argv)
{
    struct work work = work_parse(argc, argv);
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    float *input = allocate(work.count), *output = work.in_place ? input : allocate(work.count);
    static uint64_t starts_ns[MAX_ROUNDS], ends_ns[MAX_ROUNDS];
    for (int round = -WARMUP_ROUNDS; round < work.rounds; round++) {
        if (work.in_place || round == -WARMUP_ROUNDS)
            work_fill(&work, rank, input);
        else if (round == 0) /* so that only a timed round can pass the check */
            memset(output, 0, work.count * sizeof(float));
        MPI_Barrier(MPI_COMM_WORLD);
        uint64_t start_ns = sv_monotonic_ns();
        MPI_Allreduce(work.in_place ? MPI_IN_PLACE : input, output, (int)work.count, MPI_FLOAT,
                      MPI_SUM, MPI_COMM_WORLD);
        if (round >= 0) {
            ends_ns[round] = sv_monotonic_ns();
            starts_ns[round] = start_ns;
        }
        /* A rank that refills or checks early would take a core from one that is still timed. */
        MPI_Barrier(MPI_COMM_WORLD);
    }

    int verified = work_verify(&work, output);
    MPI_Allreduce(MPI_IN_PLACE, &verified, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, starts_ns, work.rounds, MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, ends_ns, work.rounds, MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
    for (int round = 0; round < work.rounds; round++)
        ends_ns[round] -= starts_ns[round];
    if (rank == 0)
        work_report(&work, ends_ns, verified);

    if (!work.in_place)
        free(output);
    free(input);
    MPI_Finalize();
    return verified ? EXIT_SUCCESS : EXIT_FAILURE;
}
