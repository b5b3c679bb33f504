/* The job's key-value table, and requests that wait under a key. Keys and values stay as they came,
 * in base64, so a key with any other character in it is not a user's. */
#include <inttypes.h>

#include "ps/control/scheduler/internal.h"

struct sv_table_entry {
    json_t *results; /* of a get; NULL while it is only waited for */
    uint64_t bytes;  /* that count against the table's limit */
    struct sv_table_waiter *waiters;
    char key[];
};

/* A request that waits. It is on its entry's list and on its member's. */
struct sv_table_waiter {
    struct sv_job_member *member;
    json_int_t id;
    const char *lack;
    uint64_t since_ns;
    struct sv_table_entry *entry;
    struct sv_table_waiter *prev, *next, *member_prev, *member_next;
};

static struct sv_table_entry *find_entry(struct sv_job *job, const char *key)
{
    return sv_dict_find(&job->entries, key, strlen(key));
}

/* NULL if memory is short. */
static struct sv_table_entry *find_or_add_entry(struct sv_job *job, const char *key)
{
    struct sv_table_entry *entry = find_entry(job, key);
    size_t length = strlen(key);
    if (entry != NULL || (entry = calloc(1, sizeof(*entry) + length + 1)) == NULL)
        return entry;
    memcpy(entry->key, key, length + 1);
    if (sv_dict_add(&job->entries, entry, entry->key, length) == SV_OK)
        return entry;
    free(entry);
    return NULL;
}

static void entry_free(void *item)
{
    struct sv_table_entry *entry = item;
    sv_assert(entry->waiters == NULL);
    json_decref(entry->results);
    free(entry);
}

/* An entry with no value goes with its last waiter. */
static void waiter_free(struct sv_job *job, struct sv_table_waiter *waiter)
{
    struct sv_table_entry *entry = waiter->entry;
    DL_DELETE(entry->waiters, waiter);
    DL_DELETE2(waiter->member->waiters, waiter, member_prev, member_next);
    free(waiter);
    if (entry->waiters == NULL && entry->results == NULL)
        free(sv_dict_remove(&job->entries, entry->key, strlen(entry->key)));
}

int sv_table_wait(struct sv_job *job, const struct sv_job_request *request, const char *key,
                  const char *lack)
{
    struct sv_table_waiter *waiter = malloc(sizeof(*waiter));
    struct sv_table_entry *entry = waiter != NULL ? find_or_add_entry(job, key) : NULL;
    if (entry == NULL) {
        free(waiter);
        return sv_fail_memory();
    }
    *waiter = (struct sv_table_waiter){
        .member = request->member, .id = request->id, .lack = lack, .entry = entry
    };
    waiter->since_ns = job->now_ns;
    DL_APPEND(entry->waiters, waiter);
    DL_APPEND2(request->member->waiters, waiter, member_prev, member_next);
    return SV_OK;
}

void sv_table_wake(struct sv_job *job, const char *key, sv_table_answer *answer, void *context)
{
    struct sv_table_entry *entry = find_entry(job, key);
    struct sv_table_waiter *waiter, *next;
    DL_FOREACH_SAFE(entry != NULL ? entry->waiters : NULL, waiter, next) {
        json_t *results = answer(context, waiter->member);
        if (results == NULL)
            continue;
        sv_job_reply(job, &waiter->member->route, waiter->id, results);
        waiter_free(job, waiter);
    }
}

static json_t *same_for_all(void *results, const struct sv_job_member *member)
{
    (void)member;
    return json_incref(results);
}

int sv_table_put(struct sv_job *job, const struct sv_job_request *request)
{
    json_t *value = json_object_get(request->body, "value");
    if (!json_is_string(value))
        return sv_fail(SV_EPROTO, "the request has no value");
    const char *key = sv_wire_string(request->body, "key");
    const struct sv_table_entry *old = find_entry(job, key);
    uint64_t others = job->table_bytes - (old != NULL ? old->bytes : 0);
    uint64_t bytes = SV_ENTRY_OVERHEAD_BYTES + strlen(key) + json_string_length(value);
    if (others + bytes > sv_job_limits.table_bytes)
        return sv_fail(SV_ENOMEM,
                       "the job's key-value table is full at %" PRIu64
                       " MiB; delete keys, and keep large values in tensors",
                       sv_job_limits.table_bytes / SV_MIB);
    json_t *results = json_pack("{sO}", "value", value);
    struct sv_table_entry *entry = results != NULL ? find_or_add_entry(job, key) : NULL;
    if (entry == NULL) {
        json_decref(results);
        return sv_fail_memory();
    }
    json_decref(entry->results);
    entry->results = results;
    entry->bytes = bytes;
    job->table_bytes = others + bytes;
    sv_table_wake(job, key, same_for_all, results);
    return sv_job_answer(job, request, NULL);
}

int sv_table_get(struct sv_job *job, const struct sv_job_request *request)
{
    const char *key = sv_wire_string(request->body, "key");
    const struct sv_table_entry *entry = find_entry(job, key);
    if (entry == NULL || entry->results == NULL)
        return sv_table_wait(job, request, key, "nobody had put a value under this key");
    return sv_job_answer(job, request, json_incref(entry->results));
}

int sv_table_delete(struct sv_job *job, const struct sv_job_request *request)
{
    struct sv_table_entry *entry = find_entry(job, sv_wire_string(request->body, "key"));
    if (entry != NULL && entry->results != NULL && entry->waiters == NULL) {
        job->table_bytes -= entry->bytes;
        entry_free(sv_dict_remove(&job->entries, entry->key, strlen(entry->key)));
    }
    return sv_job_answer(job, request, NULL);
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
    sv_error_append(why, "%s", waiter->lack);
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
        if (!sv_waits_admit(waits, waiter->since_ns, now_ns))
            continue;
        const char *colon = strchr(waiter->entry->key, ':'); /* after a claim's kind */
        json_t *encoded = json_string(colon != NULL ? colon + 1 : waiter->entry->key);
        char *name = sv_wire_to_bytes(encoded, NULL);
        struct sv_wait wait = { colon != NULL ? "open" : "get", name, 0, waiter->since_ns };
        if (name != NULL)
            sv_waits_list(
                waits, &wait,
                sv_error_new(SV_ETIMEDOUT, "%s of \"%s\": %s", wait.kind, name, waiter->lack),
                now_ns);
        free(name);
        json_decref(encoded);
    }
}

void sv_table_forget(struct sv_job *job, struct sv_job_member *member)
{
    struct sv_table_waiter *waiter, *next;
    DL_FOREACH_SAFE2(member->waiters, waiter, next, member_next)
        waiter_free(job, waiter);
}

void sv_table_free(struct sv_job *job)
{
    sv_dict_free(&job->entries, entry_free);
}
