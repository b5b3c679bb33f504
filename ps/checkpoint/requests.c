/* Sending every server its share of a save or load. */
#include <stdlib.h>
#include <string.h>

#include "ps/checkpoint/job.h"

#define MAX_REPORT_INTERVAL_MS 250

static int add_entry(struct sv_buffer *record, const struct sv_checkpoint_entry *entry)
{
    ((struct sv_checkpoint_record *)sv_buffer_data(record))->entry_count++;
    return sv_buffer_append(record, entry, sizeof(*entry));
}

/* The entry says which part of which saved tensor it is; its name goes among the strings. */
static int place_entry(const struct sv_saved_place *place, struct sv_buffer *strings,
                       struct sv_checkpoint_entry *entry)
{
    entry->first = place->first;
    entry->saved_elements = sv_shape_elements(&place->shape);
    entry->name_offset = sv_buffer_bytes(strings);
    return sv_buffer_append(strings, place->name, strlen(place->name) + 1);
}

static int add_to_servers(const struct sv_member *member, const struct sv_location *location,
                          struct sv_checkpoint_entry entry, struct sv_buffer *records)
{
    entry.sequence = location->sequence;
    for (uint32_t i = 0; i < location->spread; i++) {
        entry.first_block = entry.first_block != SV_NO_BLOCK ? i : SV_NO_BLOCK;
        SV_TRY(add_entry(&records[sv_server_after(member, location->first_server, i)], &entry));
    }
    return SV_OK;
}

static int add_tensors(struct sv_checkpoint_job *job, enum sv_checkpoint_action action,
                       struct sv_buffer *records, struct sv_buffer *strings)
{
    sv_store_begin_visit(job->client->store);
    for (size_t i = 0; i < job->count; i++) {
        const struct sv_tensor_status *known = &job->statuses[i];
        struct sv_checkpoint_entry entry = { .version = known->version,
                                             .shape = sv_tensor_sharding(job->tensors[i])->shape,
                                             .progress = { known->steps, known->hyper },
                                             .has_state = known->has_state != 0 };
        if (entry.version == 0)
            continue;
        /* Servers that have no block of a set still count the versions that are loaded. */
        struct sv_location tensor, set = { 0 };
        SV_TRY(sv_tensor_locate(job->tensors[i], &tensor,
                                action == SV_CHECKPOINT_STAGE ? &set : NULL));
        SV_TRY(place_entry(&job->places[i], strings, &entry));
        SV_TRY(add_to_servers(job->client->member, &tensor, entry, records));
        entry.first_block = SV_NO_BLOCK;
        SV_TRY(add_to_servers(job->client->member, &set, entry, records));
    }
    return SV_OK;
}

/* The servers share the tensors to check by blocks, as if they stored them. */
static int add_checks(struct sv_checkpoint_job *job, struct sv_buffer *records,
                      struct sv_buffer *strings)
{
    int server = 0;
    for (size_t i = 0; i < job->count; i++) {
        char *name = job->places[i].name;
        const struct sv_saved *saved = sv_checkpoint_find(job->windows->checkpoint, name);
        struct sv_blocks blocks =
            sv_blocks_cut(&saved->shape, sv_dtype_size(saved->dtype), job->client->member->servers);
        struct sv_checkpoint_entry entry = { 0 };
        SV_TRY(place_entry(&(struct sv_saved_place){ name, saved->shape, 0 }, strings, &entry));
        for (; entry.first_block < blocks.spread; entry.first_block++) {
            SV_TRY(add_entry(&records[server], &entry));
            server = sv_server_after(job->client->member, server, 1);
        }
    }
    return SV_OK;
}

static int add_strings(struct sv_buffer *record, const struct sv_buffer *strings)
{
    if (sv_buffer_bytes(record) + sv_buffer_bytes(strings) > SV_MAX_RECORD_BYTES)
        return sv_fail(SV_EINVAL,
                       "a server's list of tensors is above the limit of %d MiB; use prefixes",
                       (int)(SV_MAX_RECORD_BYTES / SV_MIB));
    return sv_buffer_append(record, sv_buffer_data(strings), sv_buffer_bytes(strings));
}

/* Often enough for a worker whose deadline is shorter than this one's. */
static uint64_t report_interval_ms(const struct sv_member *member)
{
    return sv_max(sv_min(member->settings.timeout_ms / 8, MAX_REPORT_INTERVAL_MS), 1);
}

static int write_records(struct sv_checkpoint_job *job, enum sv_checkpoint_action action,
                         struct sv_buffer *records)
{
    struct sv_checkpoint_record head = { .generation = job->generation,
                                         .action = action,
                                         .window = job->windows->index,
                                         .windows = job->windows->count,
                                         .report_ms = report_interval_ms(job->client->member) };
    __attribute__((cleanup(sv_buffer_free))) struct sv_buffer strings = { 0 };
    int servers = job->client->member->servers;
    SV_TRY(sv_buffer_append(&strings, job->path, strlen(job->path) + 1));
    for (int server = 0; server < servers; server++)
        SV_TRY(sv_buffer_append(&records[server], &head, sizeof(head)));
    if (action == SV_CHECKPOINT_SAVE || action == SV_CHECKPOINT_STAGE)
        SV_TRY(add_tensors(job, action, records, &strings));
    if (action == SV_CHECKPOINT_CHECK)
        SV_TRY(add_checks(job, records, &strings));
    for (int server = 0; server < servers; server++)
        SV_TRY(add_strings(&records[server], &strings));
    return SV_OK;
}

struct requests {
    struct sv_operation operation;
    struct sv_checkpoint_job *job;
    enum sv_checkpoint_action action;
    struct sv_buffer *replies;
};

static int send_records(struct requests *requests, const struct sv_buffer *records)
{
    const struct sv_member *member = requests->job->client->member;
    int result = SV_OK;
    /* Whatever becomes of the others, each server should let go of what it has staged. */
    for (int server = 0;
         server < member->servers && (result == SV_OK || requests->action == SV_CHECKPOINT_DROP);
         server++) {
        struct sv_request_spec request = { SV_RECORD_CHECKPOINT, sv_buffer_data(&records[server]),
                                           sv_buffer_bytes(&records[server]), SV_ANY_BYTES, NULL };
        int status = sv_operation_request(&requests->operation, sv_member_server(member, server),
                                          &request, NULL);
        result = status != SV_OK ? status : result;
    }
    return result;
}

static int advance(struct sv_operation *operation)
{
    struct requests *requests = (struct requests *)operation;
    int servers = requests->job->client->member->servers;
    struct sv_buffer *records;
    SV_TRY(sv_calloc(&records, (size_t)servers));
    int status = write_records(requests->job, requests->action, records);
    if (status == SV_OK)
        status = send_records(requests, records);
    for (int server = 0; server < servers; server++)
        sv_buffer_free(&records[server]);
    free(records);
    sv_operation_leave_to_peers(operation, false);
    sv_operation_finish(operation); /* once the servers have answered */
    return status;
}

static int take_answer(struct sv_operation *operation, const struct sv_answer *answer)
{
    struct sv_buffer *replies = ((struct requests *)operation)->replies;
    if (replies == NULL || answer->bytes == 0)
        return SV_OK;
    return sv_buffer_append(&replies[sv_peer_rank(sv_peer_name(answer->peer))], answer->payload,
                            answer->bytes);
}

int sv_checkpoint_job_ask_servers(struct sv_checkpoint_job *job, enum sv_checkpoint_action action,
                                  struct sv_buffer *replies)
{
    static const struct sv_operation_ops ops = { .bytes = sizeof(struct requests),
                                                 .advance = advance,
                                                 .take_answer = take_answer };
    struct sv_task *task = sv_task_new(job->client->tasks, &ops, 1);
    if (task == NULL)
        return sv_fail_memory();
    struct requests *requests = sv_task_item(task, 0);
    *requests = (struct requests){ requests->operation, job, action, replies };
    if (action == SV_CHECKPOINT_DROP) /* so that it is sent even if the job has been cancelled */
        sv_operation_leave_to_peers(&requests->operation, false);
    sv_runtime_lock(job->client->member->runtime);
    int status = sv_task_start(task, SV_OK, NULL, &task);
    sv_runtime_unlock(job->client->member->runtime);
    return status == SV_OK ? sv_checkpoint_job_await(job, task) : status;
}

void sv_checkpoint_job_report_progress(void *job)
{
    const struct sv_checkpoint_client *client = ((struct sv_checkpoint_job *)job)->client;
    SV_LOCK_GUARD(client->member->runtime);
    if (sv_tasks_idle_ms(client->tasks) >= report_interval_ms(client->member)) {
        sv_record_send(sv_peer_link(sv_member_server(client->member, 0)), SV_RECORD_PROGRESS, NULL,
                       0, NULL);
        sv_tasks_note_progress(client->tasks);
    }
}
