/* The scheduler and the server. Each runs on threads of its own, in a process of its own or inside
 * a worker's. A server keeps its share of the store, and the program may serve channels on it. */
#ifndef SHARDVAN_SERVICE_H
#define SHARDVAN_SERVICE_H

#include <shardvan/node.h>

SV_BEGIN_DECLS

struct sv_scheduler;
struct sv_server;

/* Listen at opts->scheduler for opts->workers and opts->servers. Port 0 takes a free port.
 * Ownership:  the scheduler is the caller's, until sv_scheduler_close.
 * Completion: returns once it listens; it waits for no member. */
int sv_scheduler_open(const struct sv_node_opts *opts, struct sv_scheduler **scheduler_p);

/* "host:port" with the port that was taken. Valid until the scheduler closes. */
const char *sv_scheduler_address(const struct sv_scheduler *scheduler);

/* Wait, with no deadline, until the job is over.
 * Returns: SV_OK if every member left in good order; else an error that names those who did not. */
int sv_scheduler_wait(struct sv_scheduler *scheduler);

/* Stop the scheduler and free it, without waiting for the job. NULL is ignored.
 * Threads: no other call on the scheduler may be running. */
void sv_scheduler_close(struct sv_scheduler *scheduler);

/* Join a job as a server. With opts->gpu set, shards are kept and reduced on that GPU.
 * Ownership:  the server is the caller's, until sv_server_close.
 * Completion: returns when every worker and server has joined. It serves the store from then on. */
int sv_server_open(const struct sv_node_opts *opts, struct sv_server **server_p);

/* As sv_node_rank and so on; the rank is among the servers. */
int sv_server_rank(const struct sv_server *server);
int sv_server_workers(const struct sv_server *server);
int sv_server_servers(const struct sv_server *server);
int sv_server_gpu(const struct sv_server *server);

/* As sv_alloc and sv_free, for the buffers of a server's channels. */
int sv_server_alloc(struct sv_server *server, enum sv_memory memory, uint64_t bytes, void **data_p);
int sv_server_free(struct sv_server *server, void *data);

/* As sv_register and sv_unregister, for the buffers of a server's channels. */
int sv_server_register(struct sv_server *server, enum sv_memory memory, void *data, uint64_t bytes);
int sv_server_unregister(struct sv_server *server, void *data);

/* Wait, with no deadline, until every worker has left or died. After a death it waits rejoin_ms for
 * a restart. If the job has stored tensors, rejoin_ms defaults to timeout_ms.
 * Returns: SV_EPEERLOST if the scheduler has died, or at once if it declares this server lost. */
int sv_server_wait(struct sv_server *server);

/* Leave the job, without waiting for the workers: call sv_server_wait first.
 * Ownership: frees the server with its share of the store, its channels and its sv_server_alloc
 *            buffers. NULL is ignored.
 * Threads:   no other call on the server may be running. */
void sv_server_close(struct sv_server *server);

/* As sv_node_leave. */
void sv_server_leave(struct sv_server *server);

SV_END_DECLS

#endif
