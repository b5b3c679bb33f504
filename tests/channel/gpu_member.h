/* A worker or a server of a GPU test, so that one function can script both sides. */
#ifndef SV_TESTS_CHANNEL_GPU_MEMBER_H
#define SV_TESTS_CHANNEL_GPU_MEMBER_H

#include "tests/channel/traffic.h"
#include "tests/device/rig.h"

struct member {
    enum sv_role role;
    int rank, workers, servers;
    struct sv_node *node;     /* a worker's */
    struct sv_server *server; /* a server's */
    enum sv_memory memory;
    struct rig rig; /* if the memory is a GPU's; no channel sees this stream */
    void *stream;   /* for the channels */
    struct job_pids *pids;
    int met;
};

/* Run script in every worker and server. Those for which has_gpu holds get one; NULL means all. */
void members_run(struct job_plan plan, bool (*has_gpu)(enum sv_role role, int rank),
                 void (*script)(struct member *member));

/* Name what follows in the output, and end the process if that hangs. */
void member_begin(struct member *member, const char *scene);

static inline bool member_works(const struct member *member)
{
    return member->role == SV_ROLE_WORKER;
}

/* Wait for all members. */
void member_meet(struct member *member);

/* Open a channel on the member's kind of memory. */
int member_open(struct member *member, const char *name, struct sv_channel_opts opts,
                struct sv_channel **channel_p);

/* That kind of memory: the library's if shared, and else plain. */
void *member_alloc(struct member *member, bool shared, uint64_t bytes);
void member_free(struct member *member, bool shared, void *data);

/* Host memory that a stream can copy without blocking the host. */
void *member_alloc_image(struct member *member, uint64_t bytes);
void member_free_image(struct member *member, void *data);

/* Without a GPU, a copy is made at once. */
void member_copy(struct member *member, void *stream, void *to, const void *from, uint64_t bytes);
void member_sync(struct member *member, void *stream);

#endif
