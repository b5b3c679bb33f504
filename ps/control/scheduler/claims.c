/* Claims: one id, one definition and one first server for each name of each kind. */
#include "ps/control/scheduler/claims.h"

enum {
    PAGE_BYTES = 256 << 10, /* of a list, so that other requests are served in between */
    RECORD_BYTES = 64,      /* about, besides its name and spec */
};

static void enlist(struct sv_job_claim **head, struct sv_job_claim *claim, enum sv_claim_list list)
{
    DL_APPEND2(*head, claim, prev[list], next[list]);
}

/* It need not be in the list. */
static void unlist(struct sv_job_claim **head, struct sv_job_claim *claim, enum sv_claim_list list)
{
    if (claim->prev[list] != NULL)
        DL_DELETE2(*head, claim, prev[list], next[list]);
    claim->prev[list] = NULL;
}

void sv_claims_watch(struct sv_job *job, struct sv_job_claim *claim)
{
    if (claim->prev[SV_IN_WATCHED] == NULL)
        enlist(&job->watched, claim, SV_IN_WATCHED);
}

static void claim_free(void *item)
{
    struct sv_job_claim *claim = item;
    json_decref(claim->name);
    json_decref(claim->definition);
    json_decref(claim->spec);
    free(claim->uses);
    free(claim);
}

struct sv_job_claim *sv_claims_by_id(const struct sv_job *job, json_int_t id)
{
    uint64_t key = (uint64_t)id;
    return sv_dict_find(&job->claims, &key, sizeof(key));
}

/* The request's set, or NULL if it names none. */
static int find_set(const struct sv_job *job, const json_t *request, struct sv_job_claim **set_p)
{
    json_int_t id = sv_wire_int(request, "set");
    *set_p = sv_claims_by_id(job, id);
    if (id != 0 && (*set_p == NULL || (*set_p)->kind != SV_CLAIM_SET))
        return sv_fail(SV_EINVAL, "no set has the id %lld; it may have been deleted", id);
    return SV_OK;
}

/* What the name means to this member, or NULL. */
static struct sv_job_claim *resolve(const struct sv_claim_name *named,
                                    const struct sv_job_member *member)
{
    struct sv_job_claim *claim;
    DL_FOREACH2(named->claims, claim, next[SV_IN_NAME]) {
        bool has_deleted = claim->uses != NULL && member->world == claim->world &&
                           member->role == SV_ROLE_WORKER &&
                           claim->uses[member->rank] != SV_USE_OPEN;
        if (claim->state == SV_CLAIM_PUBLISHED && !has_deleted)
            break;
    }
    return claim;
}

static bool is_visible(const struct sv_job_claim *claim, const struct sv_job_member *member)
{
    return claim == resolve(claim->named, member) &&
           (claim->set == NULL || is_visible(claim->set, member));
}

static json_t *record(const struct sv_job_claim *claim)
{
    return json_pack("{sI si sI sO sO}", "claim", (json_int_t)claim->id, "first_server",
                     claim->first_server, "set",
                     (json_int_t)(claim->set != NULL ? claim->set->id : 0), "name", claim->name,
                     "spec", claim->spec);
}

static json_t *record_if_visible(void *named, const struct sv_job_member *member)
{
    const struct sv_job_claim *claim = resolve(named, member);
    return claim != NULL && is_visible(claim, member) ? record(claim) : NULL;
}

static void wake_finders(struct sv_job *job, struct sv_claim_name *named)
{
    sv_table_wake(job, json_string_value(named->key), record_if_visible, named);
}

/* Adds to the load of the claim's servers, or with a negated number takes from it. */
static void charge_servers(struct sv_job *job, const struct sv_job_claim *claim, uint64_t bytes)
{
    for (uint64_t i = 0; i < claim->spread; i++)
        job->server_bytes[(claim->first_server + i) % job->own.size[SV_ROLE_SERVER]] += bytes;
}

static void choose_servers(struct sv_job *job, struct sv_job_claim *claim, const json_t *request)
{
    int servers = job->own.size[SV_ROLE_SERVER];
    for (int rank = 1; rank < servers; rank++)
        if (job->server_bytes[rank] < job->server_bytes[claim->first_server])
            claim->first_server = rank;
    claim->spread = sv_max(1, sv_min((uint64_t)sv_wire_int(request, "spread"), (uint64_t)servers));
    claim->bytes_per_server = sv_div_up((uint64_t)sv_wire_int(request, "bytes"), claim->spread);
    charge_servers(job, claim, claim->bytes_per_server);
}

static void name_free(void *item)
{
    struct sv_claim_name *named = item;
    json_decref(named->key);
    free(named);
}

static void free_name_if_unused(struct sv_job *job, struct sv_claim_name *named)
{
    if (named->claims == NULL)
        name_free(sv_dict_remove(&job->claim_names, json_string_value(named->key),
                                 json_string_length(named->key)));
}

static void forget(struct sv_job *job, struct sv_job_claim *claim)
{
    struct sv_claim_name *named = claim->named;
    struct sv_job_claim *tensor, *next, *later;
    DL_FOREACH_SAFE2(claim->tensors, tensor, next, next[SV_IN_SET])
        forget(job, tensor);
    sv_assert(claim->tensors == NULL);
    sv_debug(&job->settings.log, "claim %lld: dropped", (json_int_t)claim->id);
    unlist(&named->claims, claim, SV_IN_NAME);
    unlist(&job->tensors, claim, SV_IN_JOB);
    unlist(&job->watched, claim, SV_IN_WATCHED);
    if (claim->set != NULL)
        unlist(&claim->set->tensors, claim, SV_IN_SET);
    sv_dict_remove(&job->claims, &claim->id, sizeof(claim->id));
    charge_servers(job, claim, -claim->bytes_per_server);
    claim_free(claim);
    /* The tensors of a later set of this name were hidden behind it. */
    DL_FOREACH2(named->claims, later, next[SV_IN_NAME])
        DL_FOREACH2(later->tensors, tensor, next[SV_IN_SET])
            wake_finders(job, tensor->named);
    wake_finders(job, named);
    free_name_if_unused(job, named);
}

/* Members hear of a set and its tensors in one message. */
void sv_claims_drop(struct sv_job *job, struct sv_job_claim *claim)
{
    json_t *ids = json_array();
    struct sv_job_claim *tensor;
    DL_FOREACH2(claim->tensors, tensor, next[SV_IN_SET])
        json_array_append_new(ids, json_integer((json_int_t)tensor->id));
    json_array_append_new(ids, json_integer((json_int_t)claim->id));
    sv_job_tell(job, NULL, json_pack("{ss so}", "type", "deleted", "claims", ids));
    forget(job, claim);
}

static int check_new(const struct sv_job *job, const json_t *claim)
{
    static const char *const fields[] = { "name", "definition", "spec" };
    for (size_t i = 0; i < SV_COUNT_OF(fields); i++)
        if (!json_is_string(json_object_get(claim, fields[i])))
            return sv_fail(SV_EPROTO, "the request has no %s", fields[i]);
    if (sv_wire_bytes(json_object_get(claim, "name")) > SV_MAX_NAME_BYTES)
        return sv_fail(SV_EINVAL, "a name has at most %d bytes", SV_MAX_NAME_BYTES);
    if (sv_dict_count(&job->claims) >= sv_job_limits.claims)
        return sv_fail(SV_ENOMEM,
                       "the job has %zu tensors, sets and groups, which is the most that one "
                       "takes; delete some, or join small tensors into larger ones",
                       sv_dict_count(&job->claims));
    if (job->last_claim == SV_MAX_CLAIM_ID)
        return sv_fail(SV_ENOMEM,
                       "the job has opened %d tensors, sets and groups since it began, which is "
                       "the most that one takes; restart it",
                       SV_MAX_CLAIM_ID);
    return SV_OK;
}

int sv_claims_track_uses(struct sv_job_claim *claim)
{
    if (claim->uses == NULL)
        claim->uses = calloc((size_t)sv_claims_workers(claim), sizeof(*claim->uses));
    return claim->uses != NULL ? SV_OK : sv_fail_memory();
}

/* Note who has no need to delete a new claim: for a group, those outside the request's ranks; for a
 * tensor, those who have deleted its set. */
static int excuse(struct sv_job_claim *claim, const json_t *request)
{
    const uint8_t *of_set = claim->set != NULL ? claim->set->uses : NULL;
    if (claim->kind != SV_CLAIM_GROUP && of_set == NULL)
        return SV_OK;
    if (sv_claims_track_uses(claim) != SV_OK)
        return SV_ENOMEM;
    const json_t *ranks = json_object_get(request, "ranks");
    for (int rank = 0; rank < sv_claims_workers(claim); rank++)
        claim->uses[rank] = of_set != NULL  ? of_set[rank]
                            : ranks != NULL ? SV_USE_NONE
                                            : SV_USE_OPEN;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        json_int_t rank = json_integer_value(json_array_get(ranks, i));
        if (rank < 0 || rank >= sv_claims_workers(claim))
            return sv_fail(SV_EPROTO, "rank %lld is not one of the workers", rank);
        claim->uses[rank] = SV_USE_OPEN;
    }
    return SV_OK;
}

/* A new claim, which is provisional until it is published. */
static int place(struct sv_job *job, const struct sv_job_request *request,
                 struct sv_claim_name *named, struct sv_job_claim *set,
                 struct sv_job_claim **claim_p)
{
    const json_t *body = request->body;
    int rc = check_new(job, body);
    if (rc != SV_OK)
        return rc;
    struct sv_job_claim *claim = malloc(sizeof(*claim));
    if (claim == NULL)
        return sv_fail_memory();
    json_int_t kind = sv_wire_int(body, "kind");
    *claim = (struct sv_job_claim){
        .id = job->last_claim + 1,
        .kind = kind,
        .named = named,
        .name = json_incref(json_object_get(body, "name")),
        .definition = json_incref(json_object_get(body, "definition")),
        .spec = json_incref(json_object_get(body, "spec")),
        .state = SV_CLAIM_PROVISIONAL,
        .is_stored = sv_wire_bool(body, "stored"),
        .set = kind == SV_CLAIM_TENSOR ? set : NULL,
        .world = kind == SV_CLAIM_GROUP ? request->member->world : &job->own,
    };
    rc = excuse(claim, body);
    if (rc == SV_OK)
        rc = sv_dict_add(&job->claims, claim, &claim->id, sizeof(claim->id));
    if (rc != SV_OK) {
        claim_free(claim);
        return rc;
    }
    job->last_claim++;
    sv_debug(&job->settings.log, "claim %lld: provisional", (json_int_t)claim->id);
    choose_servers(job, claim, body);
    /* If faster workers have deleted its set, it comes before the claims they have made since. */
    if (claim->set != NULL && claim->uses != NULL)
        DL_PREPEND2(named->claims, claim, prev[SV_IN_NAME], next[SV_IN_NAME]);
    else
        enlist(&named->claims, claim, SV_IN_NAME);
    if (claim->set != NULL)
        enlist(&set->tensors, claim, SV_IN_SET);
    sv_claims_watch(job, claim);
    *claim_p = claim;
    return SV_OK;
}

/* Make a provisional claim the job's, and drop the other provisional ones of its name. */
static void publish(struct sv_job *job, struct sv_job_claim *claim, sv_peer_id opener)
{
    sv_assert(claim->state == SV_CLAIM_PROVISIONAL);
    sv_debug(&job->settings.log, "claim %lld: provisional -> published", (json_int_t)claim->id);
    claim->state = SV_CLAIM_PUBLISHED;
    claim->opener = opener;
    claim->order = ++job->last_order;
    if (claim->uses == NULL)
        unlist(&job->watched, claim, SV_IN_WATCHED);
    if (claim->kind == SV_CLAIM_TENSOR)
        enlist(&job->tensors, claim, SV_IN_JOB);
    if (claim->set != NULL) {
        unlist(&claim->set->tensors, claim, SV_IN_SET);
        enlist(&claim->set->tensors, claim, SV_IN_SET);
    }
    struct sv_job_claim *other, *next;
    DL_FOREACH_SAFE2(claim->named->claims, other, next, next[SV_IN_NAME])
        if (other->state == SV_CLAIM_PROVISIONAL)
            sv_claims_drop(job, other);
    wake_finders(job, claim->named);
}

static bool is_alike(const struct sv_job_claim *claim, const struct sv_job_request *request)
{
    return json_equal(json_object_get(request->body, "definition"), claim->definition) &&
           (claim->set == NULL || claim->set->id == (uint64_t)sv_wire_int(request->body, "set"));
}

static int fail_unlike(const struct sv_job_claim *claim, const struct sv_job_request *request)
{
    const json_t *definition = json_object_get(request->body, "definition");
    sv_peer_id first = claim->opener;
    sv_peer_id second = sv_job_peer(request->member);
    char *theirs = sv_wire_to_bytes(claim->definition, NULL);
    char *mine = sv_wire_to_bytes(definition, NULL);
    int rc =
        theirs == NULL || mine == NULL
            ? sv_error_status()
            : sv_fail_with(sv_error_blame(
                  sv_error_blaming(first, SV_EMISMATCH,
                                   SV_PEER_FORMAT " opens it as %.800s, but " SV_PEER_FORMAT
                                                  " opened it as %.800s; open it alike everywhere",
                                   SV_PEER_ARGS(second), mine, SV_PEER_ARGS(first), theirs),
                  second));
    free(theirs);
    free(mine);
    return rc;
}

/* Serve a request with the record of its kind and name, which lasts only while it has claims. */
static int with_name(struct sv_job *job, const struct sv_job_request *request,
                     int (*serve)(struct sv_job *job, const struct sv_job_request *request,
                                  struct sv_claim_name *named))
{
    if (job->own.size[SV_ROLE_SERVER] == 0)
        return sv_fail(SV_EINVAL, "the job has no servers; start it with at least one");
    json_t *key = json_sprintf("%lld:%s", sv_wire_int(request->body, "kind"),
                               sv_wire_string(request->body, "name"));
    if (key == NULL)
        return sv_fail_memory();
    const char *text = json_string_value(key);
    struct sv_claim_name *named = sv_dict_find(&job->claim_names, text, strlen(text));
    if (named == NULL) {
        named = calloc(1, sizeof(*named));
        if (named == NULL || sv_dict_add(&job->claim_names, named, text, strlen(text)) != SV_OK) {
            free(named);
            json_decref(key);
            return sv_fail_memory();
        }
        named->key = json_incref(key);
    }
    json_decref(key);
    int rc = serve(job, request, named);
    free_name_if_unused(job, named);
    return rc;
}

static int answer_grant(struct sv_job *job, const struct sv_job_request *request,
                        const struct sv_job_claim *claim)
{
    return sv_job_answer(
        job, request,
        json_pack("{sI si}", "claim", (json_int_t)claim->id, "first_server", claim->first_server));
}

static int grant(struct sv_job *job, const struct sv_job_request *request,
                 struct sv_claim_name *named)
{
    struct sv_job_claim *set, *claim = resolve(named, request->member);
    int rc = find_set(job, request->body, &set);
    if (rc != SV_OK)
        return rc;
    /* A faster worker may have deleted this set, and put a tensor of that name in another. */
    bool is_later = claim != NULL && set != NULL && set->uses != NULL && claim->set != NULL &&
                    claim->set->named == set->named && claim->set != set;
    if (claim != NULL && !is_later)
        return is_alike(claim, request) ? answer_grant(job, request, claim)
                                        : fail_unlike(claim, request);
    DL_FOREACH2(named->claims, claim, next[SV_IN_NAME])
        if (claim->state == SV_CLAIM_PROVISIONAL && is_alike(claim, request))
            break;
    if (claim == NULL && (rc = place(job, request, named, set, &claim)) != SV_OK)
        return rc;
    if (request->member->world == claim->world)
        publish(job, claim, sv_job_peer(request->member));
    return answer_grant(job, request, claim);
}

int sv_claims_open(struct sv_job *job, const struct sv_job_request *request)
{
    return with_name(job, request, grant);
}

static int find_by_name(struct sv_job *job, const struct sv_job_request *request,
                        struct sv_claim_name *named)
{
    json_t *found = record_if_visible(named, request->member);
    if (found != NULL)
        return sv_job_answer(job, request, found);
    return sv_table_wait(job, request, json_string_value(named->key),
                         "no worker had opened that name with options that define it");
}

int sv_claims_find(struct sv_job *job, const struct sv_job_request *request)
{
    json_int_t id = sv_wire_int(request->body, "claim");
    if (id == 0)
        return with_name(job, request, find_by_name);
    const struct sv_job_claim *claim = sv_claims_by_id(job, id);
    return claim != NULL ? sv_job_answer(job, request, record(claim))
                         : sv_fail(SV_EINVAL, "it has been deleted");
}

int sv_claims_list(struct sv_job *job, const struct sv_job_request *request)
{
    struct sv_job_claim *set;
    int rc = find_set(job, request->body, &set);
    if (rc != SV_OK)
        return rc;
    enum sv_claim_list list = set != NULL ? SV_IN_SET : SV_IN_JOB;
    json_int_t after = sv_wire_int(request->body, "after");
    const struct sv_job_claim *tensor = set != NULL ? set->tensors : job->tensors;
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
    return results != NULL ? sv_job_answer(job, request, results) : sv_fail_memory();
}

bool sv_claims_are_stored(const struct sv_job *job)
{
    const struct sv_job_claim *tensor = job->tensors;
    while (tensor != NULL && !tensor->is_stored)
        tensor = tensor->next[SV_IN_JOB];
    return tensor != NULL;
}

void sv_claims_free(struct sv_job *job)
{
    sv_dict_free(&job->claims, claim_free);
    sv_dict_free(&job->claim_names, name_free);
    free(job->server_bytes);
}
