/* Ends of channels in host memory: some pass a word, and some pass seeded traffic. */
#ifndef SV_TESTS_CHANNEL_ENDS_H
#define SV_TESTS_CHANNEL_ENDS_H

#include "tests/channel/traffic.h"

enum {
    WORD_KEY = 7,
    SMALL_REQUEST_BYTES = 1000,
    SMALL_ANSWER_BYTES = 600,
    POISON = 0xa5,
    END_DEPTH = 3,
};

/* The rdma van runs in an emulated guest, which is slow. */
bool in_guest(void);
/* A short deadline, which still leaves time to join and to connect. */
uint64_t short_ms(void);

struct sv_channel_opts small_opts(int depth);
struct sv_channel *worker_channel(struct worker *worker, const char *name,
                                  struct sv_channel_opts opts);
struct sv_channel *server_channel(struct server *server, const char *name,
                                  struct sv_channel_opts opts);

struct sv_parcel byte_parcel(uint64_t key, int peer, const void *data, uint64_t bytes);
void assert_poisoned(const void *data, uint64_t bytes);

/* A message of one tensor, with WORD_KEY. The word stays borrowed, so give a literal. */
int call_with(struct sv_channel *channel, int slot, const char *word);
int answer_with(struct sv_channel *channel, int slot, int worker, const char *word);
void assert_got(struct sv_channel *channel, int slot, int peer, const char *word);

/* The two sides of one round trip in slot 0. Each checks the word of one peer. */
void ping(struct sv_channel *channel, int server);
void pong(struct sv_channel *channel, int worker);

/* The wait fails and blames this peer, and so does all that follows. */
void assert_wait_fails(struct sv_channel *channel, int slot, int status, enum sv_role role,
                       int rank);
/* The same for a call in slot 0, which may hear of the failure before its wait does. */
void assert_call_fails(struct sv_channel *channel, int status, enum sv_role role, int rank);

/* Wait until every worker has closed its end, and close the server's. */
void close_after_workers(struct sv_channel *channel);

struct end_plan {
    const char *name;
    struct traffic traffic;
    bool no_places; /* else all keys but the last have one; a worker's, in two calls of three */
    uint64_t spin_us;
};

/* An end for traffic among all workers and servers. Slots differ in which buffers are malloc's. */
struct end {
    struct end_plan plan;
    struct sv_channel *channel;
    struct sv_node *node;
    struct sv_server *server;
    int rank, peers;
    struct end_slot {
        char *outbox, *inbox;
        uint64_t calls[JOB_MAX_MEMBERS]; /* that have been checked, with each peer */
    } slots[END_DEPTH];
};

struct end end_of_worker(struct worker *worker, struct end_plan plan);
struct end end_of_server(struct server *server, struct end_plan plan);
void end_close(struct end *end);

/* These check all that they receive, and allocate nothing. A worker's: */
void end_call(struct end *end, int slot);
void end_collect(struct end *end, int slot);
void end_run_calls(struct end *end, uint64_t rounds); /* in every slot, with all slots in flight */

/* A server's: */
void end_serve_batch(struct end *end, int slot);
void end_run_batches(struct end *end, uint64_t rounds);
int end_serve_any(struct end *end); /* returns the status of sv_channel_wait_any */

#endif
