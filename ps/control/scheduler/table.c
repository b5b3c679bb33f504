/* The job's table of names: the users' keys with their values, the names of claims, and the
 * requests that wait under either. */
#include <inttypes.h>

#include "ps/control/scheduler/internal.h"

/* A request that waits. It is on its entry's list and on its member's. */
struct sv_table_waiter {
    struct sv_job_member *member;
    json_int_t id;
    uint64_t since_ns;
    struct sv_table_entry *entry;
    struct sv_table_waiter *prev, *next, *member_prev, *member_next;
};

int sv_table_enter(struct sv_job *job, struct sv_job_request *request, bool is_key)
{
    json_int_t kind = is_key ? SV_KIND_KEY : sv_wire_int(request->body, "kind");
    if (!is_key && (kind < SV_CLAIM_TENSOR || kind > SV_CLAIM_GROUP))
        return sv_fail(SV_EPROTO, "%lld is no kind of claim", kind);
    const char *name = sv_wire_decode(request->body, is_key ? "key" : "name", NULL);
    if (name == NULL)
        return sv_error_status();
    size_t length = strlen(name);
    request->entry = sv_dict_find(&job->entries[kind], name, length);
    if (request->entry != NULL)
        return SV_OK;
    struct sv_table_entry *entry = calloc(1, sizeof(*entry) + length + 1);
    if (entry == NULL)
        return sv_fail_memory();
    entry->kind = (int)kind;
    memcpy(entry->name, name, length + 1);
    request->entry = entry;
    return sv_dict_add(&job->entries[kind], entry, entry->name, length);
}

void sv_table_drop_if_unused(struct sv_job *job, struct sv_table_entry *entry)
{
    if (entry->value != NULL || entry->claims != NULL || entry->waiters != NULL)
        return;
    sv_dict_remove(&job->entries[entry->kind], entry->name, strlen(entry->name));
    free(entry);
}

static void waiter_free(struct sv_job *job, struct sv_table_waiter *waiter)
{
    DL_DELETE(waiter->entry->waiters, waiter);
    DL_DELETE2(waiter->member->waiters, waiter, member_prev, member_next);
    sv_table_drop_if_unused(job, waiter->entry);
    free(waiter);
}

int sv_table_wait(struct sv_job *job, const struct sv_job_request *request)
{
    struct sv_table_waiter *waiter;
    SV_TRY(sv_calloc(&waiter, 1));
    *waiter = (struct sv_table_waiter){ .member = request->member,
                                        .id = request->id,
                                        .since_ns = job->now_ns,
                                        .entry = request->entry };
    DL_APPEND(request->entry->waiters, waiter);
    DL_APPEND2(request->member->waiters, waiter, member_prev, member_next);
    return SV_OK;
}

/* The entry stays, since only one with a value or a claim has results. */
void sv_table_wake(struct sv_job *job, struct sv_table_entry *entry, sv_table_answer *answer)
{
    struct sv_table_waiter *waiter, *next;
    DL_FOREACH_SAFE(entry->waiters, waiter, next) {
        json_t *results = answer(entry, waiter->member);
        if (results == NULL)
            continue;
        sv_job_reply(job, &waiter->member->route, waiter->id, results);
        waiter_free(job, waiter);
    }
}

static json_t *value_of(const struct sv_table_entry *entry, const struct sv_job_member *member)
{
    (void)member;
    return json_pack("{sO}", "value", entry->value);
}

/* Borrows the value; NULL removes it. */
static void set_value(struct sv_job *job, struct sv_table_entry *entry, json_t *value,
                      uint64_t bytes)
{
    job->table_bytes += bytes - entry->bytes;
    json_decref(entry->value);
    entry->value = json_incref(value);
    entry->bytes = bytes;
}

int sv_table_put(struct sv_job *job, const struct sv_job_request *request)
{
    struct sv_table_entry *entry = request->entry;
    json_t *value = json_object_get(request->body, "value");
    if (!json_is_string(value))
        return sv_fail(SV_EPROTO, "the request has no value");
    uint64_t key_bytes = sv_div_up(strlen(entry->name), 3) * 4; /* in base64, as the value is */
    uint64_t bytes = SV_ENTRY_OVERHEAD_BYTES + key_bytes + json_string_length(value);
    if (job->table_bytes - entry->bytes + bytes > sv_job_limits.table_bytes)
        return sv_fail(SV_ENOMEM,
                       "the job's key-value table is full at %" PRIu64
                       " MiB; delete keys, and keep large values in tensors",
                       sv_job_limits.table_bytes / SV_MIB);
    set_value(job, entry, value, bytes);
    sv_table_wake(job, entry, value_of);
    return sv_job_answer(job, request, NULL);
}

int sv_table_get(struct sv_job *job, const struct sv_job_request *request)
{
    if (request->entry->value == NULL)
        return sv_table_wait(job, request);
    return sv_job_answer(job, request, value_of(request->entry, request->member));
}

int sv_table_delete(struct sv_job *job, const struct sv_job_request *request)
{
    set_value(job, request->entry, NULL, 0);
    return sv_job_answer(job, request, NULL);
}

/* What has not happened, while a request waits under the entry. */
static const char *lack(const struct sv_table_entry *entry)
{
    return entry->kind == SV_KIND_KEY
               ? "nobody had put a value under this key"
               : "no worker had opened that name with options that define it";
}

static void append_gone(struct sv_error *error, const struct sv_world *world)
{
    if (sv_world_vacancies(world) == 0)
        return;
    sv_error_append(error, "; ");
    sv_missing_append_gone(error, world, SV_BOTH_ROLES, sv_rank_is_gone);
}

bool sv_table_expire(struct sv_job *job, const struct sv_job_request *request, struct sv_error *why)
{
    struct sv_table_waiter *waiter;
    DL_SEARCH_SCALAR2(request->member->waiters, waiter, id, request->id, member_next);
    if (waiter == NULL)
        return false;
    sv_error_append(why, "%s", lack(waiter->entry));
    waiter_free(job, waiter);
    append_gone(why, &job->own);
    if (request->member->world != &job->own)
        append_gone(why, request->member->world);
    return true;
}

void sv_table_report(const struct sv_job_member *member, struct sv_waits *waits, uint64_t now_ns)
{
    const struct sv_table_waiter *waiter;
    DL_FOREACH2(member->waiters, waiter, member_next) {
        const struct sv_table_entry *entry = waiter->entry;
        struct sv_wait wait = { entry->kind == SV_KIND_KEY ? "get" : "open", entry->name, 0,
                                waiter->since_ns };
        if (sv_waits_admit(waits, wait.since_ns, now_ns))
            sv_waits_list(
                waits, &wait,
                sv_error_new(SV_ETIMEDOUT, "%s of \"%s\": %s", wait.kind, wait.name, lack(entry)),
                now_ns);
    }
}

void sv_table_forget(struct sv_job *job, struct sv_job_member *member)
{
    struct sv_table_waiter *waiter, *next;
    DL_FOREACH_SAFE2(member->waiters, waiter, next, member_next)
        waiter_free(job, waiter);
}

static void entry_free(void *item)
{
    struct sv_table_entry *entry = item;
    sv_assert(entry->waiters == NULL);
    json_decref(entry->value);
    free(entry);
}

void sv_table_free(struct sv_job *job)
{
    for (size_t kind = 0; kind < SV_COUNT_OF(job->entries); kind++)
        sv_dict_free(&job->entries[kind], entry_free);
}
