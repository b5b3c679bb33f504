/* Claims: one id, one definition and one first server for each name of each kind. */
#include "ps/control/scheduler/placement.h"

#include <utlist.h>

#include "src/base/util.h"

enum {
    PAGE_BYTES = 256 << 10, /* of a list, so that other requests are served in between */
    RECORD_BYTES = 64,      /* about, besides its name and spec */
};

static void enlist(struct sv_placed **head, struct sv_placed *placed, enum sv_claim_list list)
{
    DL_APPEND2(*head, placed, prev[list], next[list]);
}

/* It need not be in the list. */
static void unlist(struct sv_placed **head, struct sv_placed *placed, enum sv_claim_list list)
{
    if (placed->prev[list] != NULL)
        DL_DELETE2(*head, placed, prev[list], next[list]);
    placed->prev[list] = NULL;
}

void sv_placed_watch(struct sv_job *job, struct sv_placed *placed)
{
    if (placed->prev[SV_IN_WATCHED] == NULL)
        enlist(&job->watched, placed, SV_IN_WATCHED);
}

static void placed_free(struct sv_placed *placed)
{
    json_decref(placed->name);
    json_decref(placed->definition);
    json_decref(placed->spec);
    free(placed->uses);
    free(placed);
}

struct sv_placed *sv_placed_find(const struct sv_job *job, json_int_t id)
{
    uint64_t key = (uint64_t)id;
    return sv_index_find(&job->claims, &key, sizeof(key));
}

/* The request's set, or NULL if it names none. */
static int find_set(const struct sv_job *job, const json_t *request, struct sv_placed **set_p)
{
    json_int_t id = sv_wire_int(request, "set");
    *set_p = sv_placed_find(job, id);
    if (id != 0 && (*set_p == NULL || (*set_p)->kind != SV_CLAIM_SET))
        return sv_fail(SV_EINVAL, "no set has the id %lld; it may have been deleted", id);
    return SV_OK;
}

/* What the name means to this member, or NULL. named may be NULL. */
static struct sv_placed *resolve(const struct sv_claim_name *named,
                                 const struct sv_attendee *member)
{
    struct sv_placed *placed;
    DL_FOREACH2(named != NULL ? named->claims : NULL, placed, next[SV_IN_NAME]) {
        bool has_deleted = placed->uses != NULL && member->world == placed->world &&
                           member->role == SV_ROLE_WORKER &&
                           placed->uses[member->rank] != SV_USE_OPEN;
        if (!placed->is_provisional && !has_deleted)
            break;
    }
    return placed;
}

static bool is_visible(const struct sv_placed *placed, const struct sv_attendee *member)
{
    return placed == resolve(placed->named, member) &&
           (placed->set == NULL || is_visible(placed->set, member));
}

static json_t *record(const struct sv_placed *placed)
{
    return json_pack("{sI si sI sO sO}", "claim", (json_int_t)placed->id, "first_server",
                     placed->first_server, "set",
                     (json_int_t)(placed->set != NULL ? placed->set->id : 0), "name", placed->name,
                     "spec", placed->spec);
}

static json_t *record_if_visible(void *named, const struct sv_attendee *member)
{
    const struct sv_placed *placed = resolve(named, member);
    return placed != NULL && is_visible(placed, member) ? record(placed) : NULL;
}

static void wake_finders(struct sv_job *job, struct sv_claim_name *named)
{
    sv_table_wake(job, json_string_value(named->key), record_if_visible, named);
}

/* Adds to the load of the claim's servers, or with a negated number takes from it. */
static void charge_servers(struct sv_job *job, const struct sv_placed *placed, uint64_t bytes)
{
    for (uint64_t i = 0; i < placed->spread; i++)
        job->server_bytes[(placed->first_server + i) % job->own.size[SV_ROLE_SERVER]] += bytes;
}

static void choose_servers(struct sv_job *job, struct sv_placed *placed, const json_t *request)
{
    int servers = job->own.size[SV_ROLE_SERVER];
    for (int rank = 1; rank < servers; rank++)
        if (job->server_bytes[rank] < job->server_bytes[placed->first_server])
            placed->first_server = rank;
    placed->spread = sv_max(1, sv_min((uint64_t)sv_wire_int(request, "spread"), (uint64_t)servers));
    placed->bytes_per_server = sv_div_up((uint64_t)sv_wire_int(request, "bytes"), placed->spread);
    charge_servers(job, placed, placed->bytes_per_server);
}

static void free_name_if_unused(struct sv_job *job, struct sv_claim_name *named)
{
    if (named->claims != NULL || job->names == NULL)
        return;
    HASH_DEL(job->names, named);
    json_decref(named->key);
    free(named);
}

static void forget(struct sv_job *job, struct sv_placed *placed)
{
    struct sv_claim_name *named = placed->named;
    struct sv_placed *tensor, *next, *later;
    DL_FOREACH_SAFE2(placed->tensors, tensor, next, next[SV_IN_SET])
        forget(job, tensor);
    unlist(&named->claims, placed, SV_IN_NAME);
    unlist(&job->tensors, placed, SV_IN_JOB);
    unlist(&job->watched, placed, SV_IN_WATCHED);
    if (placed->set != NULL)
        unlist(&placed->set->tensors, placed, SV_IN_SET);
    sv_index_remove(&job->claims, placed, sizeof(placed->id));
    charge_servers(job, placed, -placed->bytes_per_server);
    placed_free(placed);
    /* The tensors of a later set of this name were hidden behind it. */
    DL_FOREACH2(named->claims, later, next[SV_IN_NAME])
        DL_FOREACH2(later->tensors, tensor, next[SV_IN_SET])
            wake_finders(job, tensor->named);
    wake_finders(job, named);
    free_name_if_unused(job, named);
}

/* Members hear of a set and its tensors in one message. */
void sv_placed_drop(struct sv_job *job, struct sv_placed *placed)
{
    json_t *ids = json_array();
    struct sv_placed *tensor;
    DL_FOREACH2(placed->tensors, tensor, next[SV_IN_SET])
        json_array_append_new(ids, json_integer((json_int_t)tensor->id));
    json_array_append_new(ids, json_integer((json_int_t)placed->id));
    sv_job_tell_all(job, json_pack("{ss so}", "type", "deleted", "claims", ids));
    forget(job, placed);
}

static int check_new(const struct sv_job *job, const json_t *claim)
{
    static const char *const fields[] = { "name", "definition", "spec" };
    for (size_t i = 0; i < SV_COUNT_OF(fields); i++)
        if (!json_is_string(json_object_get(claim, fields[i])))
            return sv_fail(SV_EPROTO, "the request has no %s", fields[i]);
    if (sv_wire_bytes(json_object_get(claim, "name")) > SV_MAX_NAME_BYTES)
        return sv_fail(SV_EINVAL, "a name has at most %d bytes", SV_MAX_NAME_BYTES);
    if (job->claims.count >= sv_job_limits.claims)
        return sv_fail(SV_ENOMEM,
                       "the job has %zu tensors, sets and groups, which is the most that one "
                       "takes; delete some, or join small tensors into larger ones",
                       job->claims.count);
    if (job->last_claim == SV_MAX_CLAIM_ID)
        return sv_fail(SV_ENOMEM,
                       "the job has opened %d tensors, sets and groups since it began, which is "
                       "the most that one takes; restart it",
                       SV_MAX_CLAIM_ID);
    return SV_OK;
}

/* A new claim, which is provisional until it is published. */
static int place(struct sv_job *job, const struct sv_job_request *request,
                 struct sv_claim_name *named, struct sv_placed *set, struct sv_placed **placed_p)
{
    const json_t *body = request->body;
    int rc = check_new(job, body);
    if (rc != SV_OK)
        return rc;
    struct sv_placed *placed = malloc(sizeof(*placed));
    if (placed == NULL)
        return sv_fail_memory();
    json_int_t kind = sv_wire_int(body, "kind");
    *placed = (struct sv_placed){
        .id = job->last_claim + 1,
        .kind = kind,
        .named = named,
        .name = json_incref(json_object_get(body, "name")),
        .definition = json_incref(json_object_get(body, "definition")),
        .spec = json_incref(json_object_get(body, "spec")),
        .is_provisional = true,
        .is_stored = json_is_true(json_object_get(body, "stored")),
        .set = kind == SV_CLAIM_TENSOR ? set : NULL,
        .world = kind == SV_CLAIM_GROUP ? request->member->world : &job->own,
    };
    rc = sv_placed_excuse(placed, body);
    if (rc == SV_OK)
        rc = sv_index_add(&job->claims, placed, sizeof(placed->id));
    if (rc != SV_OK) {
        placed_free(placed);
        return rc;
    }
    job->last_claim++;
    choose_servers(job, placed, body);
    /* One that others have deleted already comes before any that they have opened since. */
    if (placed->set != NULL && placed->uses != NULL)
        DL_PREPEND2(named->claims, placed, prev[SV_IN_NAME], next[SV_IN_NAME]);
    else
        enlist(&named->claims, placed, SV_IN_NAME);
    if (placed->set != NULL)
        enlist(&set->tensors, placed, SV_IN_SET);
    sv_placed_watch(job, placed);
    *placed_p = placed;
    return SV_OK;
}

/* Make a provisional claim the job's, and drop the other provisional ones of its name. */
static void publish(struct sv_job *job, struct sv_placed *placed, sv_peer_id opener)
{
    placed->is_provisional = false;
    placed->opener = opener;
    placed->order = ++job->last_order;
    if (placed->uses == NULL)
        unlist(&job->watched, placed, SV_IN_WATCHED);
    if (placed->kind == SV_CLAIM_TENSOR)
        enlist(&job->tensors, placed, SV_IN_JOB);
    if (placed->set != NULL) {
        unlist(&placed->set->tensors, placed, SV_IN_SET);
        enlist(&placed->set->tensors, placed, SV_IN_SET);
    }
    struct sv_placed *other, *next;
    DL_FOREACH_SAFE2(placed->named->claims, other, next, next[SV_IN_NAME])
        if (other->is_provisional)
            sv_placed_drop(job, other);
    wake_finders(job, placed->named);
}

static bool is_alike(const struct sv_placed *placed, const struct sv_job_request *request)
{
    return json_equal(json_object_get(request->body, "definition"), placed->definition) &&
           (placed->set == NULL || placed->set->id == (uint64_t)sv_wire_int(request->body, "set"));
}

static int check_same(const struct sv_placed *placed, const struct sv_job_request *request)
{
    const json_t *definition = json_object_get(request->body, "definition");
    if (is_alike(placed, request))
        return SV_OK;
    sv_peer_id first = placed->opener;
    sv_peer_id second = sv_attendee_peer(request->member);
    char *theirs = sv_wire_to_bytes(placed->definition, NULL);
    char *mine = sv_wire_to_bytes(definition, NULL);
    if (theirs != NULL && mine != NULL) {
        sv_error_init(sv_error_last(), SV_EMISMATCH,
                      SV_PEER_FORMAT " opens it as %.800s, but " SV_PEER_FORMAT
                                     " opened it as %.800s; open it alike everywhere",
                      SV_PEER_ARGS(second), mine, SV_PEER_ARGS(first), theirs);
        sv_error_blame(sv_error_last(), first);
        sv_error_blame(sv_error_last(), second);
    }
    free(theirs);
    free(mine);
    return sv_error_status();
}

/* Gives the key of the request's kind and name, to be released, and its entry, or NULL. */
static int look_up(struct sv_job *job, const struct sv_job_request *request, json_t **key_p,
                   struct sv_claim_name **named_p)
{
    if (job->own.size[SV_ROLE_SERVER] == 0)
        return sv_fail(SV_EINVAL, "the job has no servers; start it with at least one");
    json_t *key = json_sprintf("%lld:%s", sv_wire_int(request->body, "kind"),
                               sv_wire_string(request->body, "name"));
    if (key == NULL)
        return sv_fail_memory();
    HASH_FIND(hh, job->names, json_string_value(key), json_string_length(key), *named_p);
    *key_p = key;
    return SV_OK;
}

/* NULL if memory is short. */
static struct sv_claim_name *add_name(struct sv_job *job, json_t *key)
{
    struct sv_claim_name *named = calloc(1, sizeof(*named));
    if (named == NULL)
        return NULL;
    HASH_ADD_KEYPTR(hh, job->names, json_string_value(key), json_string_length(key), named);
    if (named->hh.tbl == NULL) {
        free(named);
        return NULL;
    }
    named->key = json_incref(key);
    return named;
}

static int grant(struct sv_job *job, const struct sv_job_request *request,
                 struct sv_claim_name *named, struct sv_placed **placed_p)
{
    struct sv_placed *set, *placed = *placed_p = resolve(named, request->member);
    int rc = find_set(job, request->body, &set);
    if (rc != SV_OK)
        return rc;
    /* A faster worker may have deleted this set, and put a tensor of that name in another. */
    bool is_later = placed != NULL && set != NULL && set->uses != NULL && placed->set != NULL &&
                    placed->set->named == set->named && placed->set != set;
    if (placed != NULL && !is_later)
        return check_same(placed, request);
    DL_FOREACH2(named->claims, placed, next[SV_IN_NAME])
        if (placed->is_provisional && is_alike(placed, request))
            break;
    if (placed == NULL && (rc = place(job, request, named, set, &placed)) != SV_OK)
        return rc;
    if (request->member->world == placed->world)
        publish(job, placed, sv_attendee_peer(request->member));
    *placed_p = placed;
    return SV_OK;
}

int sv_placement_claim(struct sv_job *job, const struct sv_job_request *request)
{
    json_t *key;
    struct sv_claim_name *named;
    int rc = look_up(job, request, &key, &named);
    if (rc != SV_OK)
        return rc;
    if (named == NULL)
        named = add_name(job, key);
    json_decref(key);
    if (named == NULL)
        return sv_fail_memory();
    struct sv_placed *placed;
    rc = grant(job, request, named, &placed);
    if (rc == SV_OK)
        sv_job_reply(job, &request->route, request->id,
                     json_pack("{sI si}", "claim", (json_int_t)placed->id, "first_server",
                               placed->first_server));
    free_name_if_unused(job, named);
    return rc;
}

static int find_by_id(struct sv_job *job, const struct sv_job_request *request)
{
    const struct sv_placed *placed = sv_placed_find(job, sv_wire_int(request->body, "claim"));
    if (placed == NULL)
        return sv_fail(SV_EINVAL, "it has been deleted");
    sv_job_reply(job, &request->route, request->id, record(placed));
    return SV_OK;
}

int sv_placement_find(struct sv_job *job, const struct sv_job_request *request)
{
    if (sv_wire_int(request->body, "claim") != 0)
        return find_by_id(job, request);
    json_t *key;
    struct sv_claim_name *named;
    int rc = look_up(job, request, &key, &named);
    if (rc != SV_OK)
        return rc;
    json_t *found = record_if_visible(named, request->member);
    if (found != NULL)
        sv_job_reply(job, &request->route, request->id, found);
    else
        rc = sv_table_wait(job, request, json_string_value(key),
                           "no worker had opened that name with options that define it");
    json_decref(key);
    return rc;
}

int sv_placement_list(struct sv_job *job, const struct sv_job_request *request)
{
    struct sv_placed *set;
    int rc = find_set(job, request->body, &set);
    if (rc != SV_OK)
        return rc;
    enum sv_claim_list list = set != NULL ? SV_IN_SET : SV_IN_JOB;
    json_int_t after = sv_wire_int(request->body, "after");
    const struct sv_placed *tensor = set != NULL ? set->tensors : job->tensors;
    json_t *page = json_array();
    for (size_t bytes = 0; tensor != NULL && bytes < PAGE_BYTES; tensor = tensor->next[list]) {
        if (tensor->order <= after || !is_visible(tensor, request->member))
            continue;
        if (json_array_append_new(page, record(tensor)) != 0) {
            json_decref(page);
            return sv_fail_memory();
        }
        after = tensor->order;
        bytes += RECORD_BYTES + json_string_length(tensor->name) + json_string_length(tensor->spec);
    }
    json_t *results =
        json_pack("{so sI sb}", "tensors", page, "after", after, "more", tensor != NULL);
    if (results == NULL)
        return sv_fail_memory();
    sv_job_reply(job, &request->route, request->id, results);
    return SV_OK;
}

bool sv_placement_stores(const struct sv_job *job)
{
    const struct sv_placed *tensor = job->tensors;
    while (tensor != NULL && !tensor->is_stored)
        tensor = tensor->next[SV_IN_JOB];
    return tensor != NULL;
}

void sv_placement_free(struct sv_job *job)
{
    struct sv_claim_name *named = job->names, *next_name;
    HASH_CLEAR(hh, job->names);
    for (; named != NULL; named = next_name) {
        next_name = named->hh.next;
        struct sv_placed *placed, *next;
        DL_FOREACH_SAFE2(named->claims, placed, next, next[SV_IN_NAME])
            placed_free(placed);
        json_decref(named->key);
        free(named);
    }
    sv_index_free(&job->claims);
    free(job->server_bytes);
}
