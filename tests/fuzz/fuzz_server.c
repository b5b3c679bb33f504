/* The records that a server takes from its workers. */
#include <sched.h>
#include <sys/stat.h>

#include "ps/checkpoint/server.h"
#include "ps/node/internal.h"
#include "tests/fuzz/script.h"
#include "tests/fuzz/stand_in_van.h"
#include "tests/fuzz/steps.h"

#define PASSES 6

static struct sv_transport_config server_config;
static bool saved;

int __real_sv_transport_open(const struct sv_transport_config *config, struct sv_transport **out);
int __wrap_sv_transport_open(const struct sv_transport_config *config, struct sv_transport **out);
int __real_sv_checkpoint_open(const char *folder, struct sv_checkpoint **checkpoint_p);
int __wrap_sv_checkpoint_open(const char *folder, struct sv_checkpoint **checkpoint_p);
__typeof__(sv_shard_write) __real_sv_shard_write, __wrap_sv_shard_write;
void __wrap_sv_pages_prepare(void *data, uint64_t bytes);

int __wrap_sv_transport_open(const struct sv_transport_config *config, struct sv_transport **out)
{
    server_config = *config;
    return __real_sv_transport_open(config, out);
}

/* A checkpoint request names a folder, and these two are all that use it. */
int __wrap_sv_checkpoint_open(const char *folder, struct sv_checkpoint **checkpoint_p)
{
    fuzz_touch(folder, strlen(folder));
    return __real_sv_checkpoint_open(fuzz_checkpoint, checkpoint_p);
}

int __wrap_sv_shard_write(const char *folder, uint64_t generation, int index, int count,
                          const struct sv_slice *slices, size_t slice_count,
                          const struct sv_access *access, json_t **receipt_p)
{
    fuzz_touch(folder, strlen(folder));
    saved = true;
    mkdir(fuzz_path("saves"), S_IRWXU);
    return __real_sv_shard_write(fuzz_path("saves"), generation, index, count, slices, slice_count,
                                 access, receipt_p);
}

void __wrap_sv_pages_prepare(void *data, uint64_t bytes)
{
    fuzz_touch(data, bytes);
}

static bool has_thread(const struct sv_checkpoint_server *checkpoints)
{
    return checkpoints->requests != NULL && checkpoints->requests->state != SV_CHECKPOINT_QUEUED;
}

static void make_passes(struct sv_server *server)
{
    for (int i = 0; i < PASSES || has_thread(server->checkpoints); i++) {
        sv_runtime_unlock(server->member.runtime);
        if (i >= PASSES)
            sched_yield();
        sv_runtime_lock(server->member.runtime);
    }
}

/* A copy of just its size, so that the sanitizer sees a read past its end. */
static int deliver(struct sv_link *link, uint32_t type, const void *data, size_t bytes)
{
    void *record = malloc(bytes);
    fuzz_assert(record != NULL);
    memcpy(record, data, bytes);
    int status =
        type < SV_FIRST_RECORD_TYPE
            ? sv_move_record(link, type, record, bytes)
            : server_config.events->record(server_config.context, link, type, record, bytes);
    free(record);
    if (status != SV_OK)
        sv_link_close(link, sv_error_caught());
    return status;
}

static bool take_steps(struct sv_server *server, const uint8_t *at, const uint8_t *end)
{
    struct sv_link *links[STEP_PEERS] = { NULL };
    bool taken = true;
    for (struct step step; (size_t)(end - at) >= sizeof(step);) {
        memcpy(&step, at, sizeof(step));
        at += sizeof(step);
        size_t bytes = sv_min(step.bytes, (size_t)(end - at));
        int peer = step.peer % STEP_PEERS;
        if (links[peer] == NULL || !sv_link_up(links[peer]))
            links[peer] =
                stand_in_van_accept(server->member.transport, sv_world_worker(peer / 2, peer % 2));
        if (step.type == STEP_CUT) {
            sv_link_break(links[peer], sv_error_new(SV_EPEERLOST, "the cable fell out"));
        } else {
            taken &= deliver(links[peer], step.type, at, bytes) == SV_OK;
        }
        make_passes(server);
        at += sv_min(sv_round_up(bytes, sizeof(step)), (size_t)(end - at));
    }
    return taken;
}

bool fuzz_one(const uint8_t *data, size_t bytes)
{
    static struct sv_buffer script;
    if (sv_buffer_bytes(&script) == 0)
        script_welcome(&script, 0);
    if (bytes < sizeof(uint64_t))
        return false;
    struct sv_node_opts opts = script_start(sv_buffer_data(&script), sv_buffer_bytes(&script));
    stand_in_van_choose(data[0] & 1);
    struct sv_server *server;
    fuzz_assert(sv_server_open(&opts, &server) == SV_OK);
    sv_runtime_lock(server->member.runtime);
    bool taken = take_steps(server, data + sizeof(uint64_t), data + bytes);
    sv_runtime_unlock(server->member.runtime);
    sv_server_close(server);
    if (saved)
        fuzz_remove(fuzz_path("saves"));
    saved = false;
    return taken;
}
