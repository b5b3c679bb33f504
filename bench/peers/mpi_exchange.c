/* Round trips with MPI_Send and MPI_Recv between two ranks. MPI aborts on its own errors. */
#include <mpi.h>
#include <stdio.h>

#include "bench/peers/pair.h"

static void tell(const struct pair *pair, const void *data, size_t bytes)
{
    MPI_Send(data, (int)bytes, MPI_BYTE, !pair->serves, 0, MPI_COMM_WORLD);
}

static void hear(const struct pair *pair, void *data, size_t bytes)
{
    MPI_Recv(data, (int)bytes, MPI_BYTE, !pair->serves, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void send_out(const struct pair *pair)
{
    tell(pair, pair->out, pair->out_bytes);
}

static const char *receive_in(const struct pair *pair)
{
    hear(pair, pair->in, pair->in_bytes);
    return pair->in;
}

int main(int argc, char **argv)
{
    static const struct pair_ops ops = { tell, hear, send_out, receive_in, NULL, NULL };
    struct pair pair = pair_parse(argc, argv, NULL);
    int rank, size, status = 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size == 2) {
        pair_take_role(&pair, rank == 1);
        status = pair_run(&pair, &ops);
    } else {
        fprintf(stderr, "%s: start it with mpirun -n 2\n", argv[0]);
    }
    MPI_Finalize();
    return status;
}
