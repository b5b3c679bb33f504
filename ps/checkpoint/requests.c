/* Sending every server its share of a save or load. */
#include <stdlib.h>
#include <string.h>

#include "ps/checkpoint/job.h"

#define MAX_REPORT_INTERVAL_MS 250

static int add_entry(struct sv_buffer *record, const struct sv_errand_entry *entry)
{
    ((struct sv_errand_record *)sv_buffer_data(record))->entry_count++;
    return sv_buffer_append(record, entry, sizeof(*entry));
}

/* The entry says which part of which saved tensor it is; its name goes among the strings. */
static int place_entry(const struct sv_saved_place *place, struct sv_buffer *strings,
                       struct sv_errand_entry *entry)
{
    entry->first = place->first;
    entry->saved_elements = sv_shape_elements(&place->shape);
    entry->name_offset = sv_buffer_bytes(strings);
    return sv_buffer_append(strings, place->name, strlen(place->name) + 1);
}

static int add_sequence(struct sv_sequence *sequence, struct sv_errand_entry entry,
                        struct sv_buffer *records)
{
    int status = sv_sequence_reach(sequence, sequence->first_server, sequence->spread);
    status = status == SV_EAGAIN ? SV_OK : status;
    entry.context = sequence->id;
    for (uint32_t step = 0; step < sequence->spread && status == SV_OK; step++) {
        entry.first_block = entry.first_block != SV_NO_BLOCK ? step : SV_NO_BLOCK;
        status = add_entry(&records[sv_server_after(sequence->node, sequence->first_server, step)],
                           &entry);
    }
    return status;
}

static int add_tensors(struct sv_chore *chore, enum sv_errand_kind kind, struct sv_buffer *records,
                       struct sv_buffer *strings)
{
    uint64_t call = ++chore->node->calls;
    int status = SV_OK;
    for (size_t i = 0; i < chore->count && status == SV_OK; i++) {
        struct sv_sequence *sequence = &chore->tensors[i]->sequence;
        struct sv_errand_entry entry = { .version = chore->rows[i].version,
                                         .shape = chore->tensors[i]->form.shape,
                                         .progress = { chore->rows[i].steps, chore->rows[i].hyper },
                                         .has_state = chore->rows[i].has_state != 0 };
        if (entry.version == 0)
            continue;
        status = place_entry(&chore->places[i], strings, &entry);
        if (status == SV_OK)
            status = add_sequence(sequence, entry, records);
        /* Servers that have no block of a set still count its versions. */
        struct sv_set *set = sv_sequence_named_set(sequence);
        if (status == SV_OK && kind == SV_ERRAND_STAGE && set != NULL && set->met_in_call != call) {
            set->met_in_call = call;
            entry.first_block = SV_NO_BLOCK;
            status = add_sequence(&set->sequence, entry, records);
        }
    }
    return status;
}

/* The servers share the tensors to check by blocks, as if they stored them. */
static int add_checks(struct sv_chore *chore, struct sv_buffer *records, struct sv_buffer *strings)
{
    int status = SV_OK, server = 0;
    for (size_t i = 0; i < chore->count && status == SV_OK; i++) {
        char *name = chore->places[i].name;
        const struct sv_saved *saved = sv_checkpoint_find(chore->windows->checkpoint, name);
        struct sv_blocks blocks =
            sv_blocks_cut(&saved->shape, sv_dtype_size(saved->dtype), chore->node->member.servers);
        struct sv_errand_entry entry = { 0 };
        status = place_entry(&(struct sv_saved_place){ name, saved->shape, 0 }, strings, &entry);
        for (; entry.first_block < blocks.spread && status == SV_OK; entry.first_block++) {
            status = add_entry(&records[server], &entry);
            server = sv_server_after(chore->node, server, 1);
        }
    }
    return status;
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

static int write_records(struct sv_chore *chore, enum sv_errand_kind kind, uint64_t generation,
                         struct sv_buffer *records)
{
    struct sv_errand_record head = { .generation = generation,
                                     .kind = kind,
                                     .window = chore->windows->index,
                                     .windows = chore->windows->count,
                                     .report_ms = report_interval_ms(&chore->node->member) };
    struct sv_buffer strings = { 0 };
    int servers = chore->node->member.servers;
    int status = sv_buffer_append(&strings, chore->path, strlen(chore->path) + 1);
    for (int server = 0; server < servers && status == SV_OK; server++)
        status = sv_buffer_append(&records[server], &head, sizeof(head));
    if (status == SV_OK && (kind == SV_ERRAND_SAVE || kind == SV_ERRAND_STAGE))
        status = add_tensors(chore, kind, records, &strings);
    if (status == SV_OK && kind == SV_ERRAND_CHECK)
        status = add_checks(chore, records, &strings);
    for (int server = 0; server < servers && status == SV_OK; server++)
        status = add_strings(&records[server], &strings);
    sv_buffer_free(&strings);
    return status;
}

/* Its one flight is past every stage but the wait for its answers. */
static int send_records(struct sv_chore *chore, enum sv_errand_kind kind, struct sv_task *task,
                        const struct sv_buffer *records, struct sv_buffer *replies)
{
    struct sv_flight *flight = task->flights;
    flight->sequence = &chore->node->chore_group->sequence;
    flight->stage = SV_STAGE_FILLING;
    int status = sv_task_start(task, SV_OK, NULL, &task);
    for (int server = 0; server < chore->node->member.servers; server++) {
        /* Whatever becomes of the others, each server should let go of what it has staged. */
        if ((!flight->failed || kind == SV_ERRAND_DROP) &&
            sv_request_errand(flight, server, &records[server],
                              replies != NULL ? &replies[server] : NULL) != SV_OK)
            sv_flight_fail(flight);
    }
    return status;
}

int sv_errands_run(struct sv_chore *chore, enum sv_errand_kind kind, uint64_t generation,
                   struct sv_buffer *replies)
{
    const struct sv_member *member = &chore->node->member;
    struct sv_buffer *records = calloc((size_t)member->servers, sizeof(*records));
    struct sv_task *task = records != NULL ? sv_task_new(chore->node, 1) : NULL;
    sv_runtime_lock(member->runtime);
    int status = task != NULL ? write_records(chore, kind, generation, records) : sv_fail_memory();
    if (status == SV_OK)
        status = send_records(chore, kind, task, records, replies);
    else
        free(task);
    sv_runtime_unlock(member->runtime);
    for (int server = 0; records != NULL && server < member->servers; server++)
        sv_buffer_free(&records[server]);
    free(records);
    return status == SV_OK ? sv_chore_await(chore, task) : status;
}

void sv_errands_report(void *argument)
{
    struct sv_node *node = ((struct sv_chore *)argument)->node;
    sv_runtime_lock(node->member.runtime);
    uint64_t idle_ms = (sv_now_ns() - node->chore_progress_ns) / SV_NS_PER_MS;
    if (idle_ms >= report_interval_ms(&node->member) && node->contacts[0].link != NULL) {
        struct sv_errand_record record = { .kind = SV_ERRAND_REPORT };
        sv_link_send(node->contacts[0].link, SV_RECORD_ERRAND, &record, sizeof(record));
        sv_chore_take_progress(node);
    }
    sv_runtime_unlock(node->member.runtime);
}
