/* Claims: one id, one definition and one first server for each name of each kind. */
#include "ps/control/control.h"
#include "ps/control/job.h"
#include "src/base/util.h"

enum {
    PAGE_BYTES = 256 << 10, /* of a list, so that other requests are served in between */
    RECORD_BYTES = 64,      /* about, besides its name and spec */
};

struct sv_placed {
    uint32_t id, set;
    int first_server;
    json_int_t kind;
    sv_peer_id opener;
    json_t *key, *name, *definition, *spec; /* all but the key as they came, in base64 */
    struct sv_listing tensors;              /* a set's */
    struct sv_placed *next[2];              /* a tensor's: among all, and in its set */
    UT_hash_handle hh;
};

static void placed_free(struct sv_placed *placed)
{
    json_decref(placed->key);
    json_decref(placed->name);
    json_decref(placed->definition);
    json_decref(placed->spec);
    free(placed);
}

/* NULL if there is none of that id and kind. */
static struct sv_placed *by_id(struct sv_job *job, json_int_t id, enum sv_claim_kind kind)
{
    if (id < 1 || id > HASH_COUNT(job->claims))
        return NULL;
    struct sv_placed *placed = ((struct sv_placed **)sv_buffer_data(&job->by_id))[id - 1];
    return placed->kind == kind ? placed : NULL;
}

/* The listing of the request's set, or of all tensors if it names none. */
static int find_listing(struct sv_job *job, const struct sv_job_request *request,
                        struct sv_listing **listing_p)
{
    json_int_t id = sv_wire_int(request->body, "set");
    struct sv_placed *set = by_id(job, id, SV_CLAIM_SET);
    if (id != 0 && set == NULL)
        return sv_fail(SV_EINVAL, "no set has the id %lld", id);
    *listing_p = set != NULL ? &set->tensors : &job->tensors;
    return SV_OK;
}

static void append(struct sv_listing *listing, struct sv_placed *tensor, bool of_set)
{
    *(listing->last != NULL ? &listing->last->next[of_set] : &listing->first) = tensor;
    listing->last = tensor;
}

static json_t *record(const struct sv_placed *placed)
{
    return json_pack("{sI si sO sO}", "claim", (json_int_t)placed->id, "first_server",
                     placed->first_server, "name", placed->name, "spec", placed->spec);
}

/* Returns the least loaded server, having charged it and those after it. */
static int charge_servers(struct sv_job *job, uint64_t bytes, uint64_t spread)
{
    int servers = job->own.size[SV_ROLE_SERVER], first = 0;
    for (int rank = 1; rank < servers; rank++)
        if (job->server_bytes[rank] < job->server_bytes[first])
            first = rank;
    spread = sv_max(1, sv_min(spread, (uint64_t)servers));
    for (uint64_t i = 0; i < spread; i++)
        job->server_bytes[(first + i) % servers] += sv_div_up(bytes, spread);
    return first;
}

static int check_new(const struct sv_job *job, const json_t *claim)
{
    static const char *const fields[] = { "name", "definition", "spec" };
    for (size_t i = 0; i < SV_COUNT_OF(fields); i++)
        if (!json_is_string(json_object_get(claim, fields[i])))
            return sv_fail(SV_EPROTO, "the request has no %s", fields[i]);
    if (sv_wire_bytes(json_object_get(claim, "name")) > SV_MAX_NAME_BYTES)
        return sv_fail(SV_EINVAL, "a name has at most %d bytes", SV_MAX_NAME_BYTES);
    if (HASH_COUNT(job->claims) >= sv_job_limits.claims)
        return sv_fail(SV_ENOMEM,
                       "the job has %u tensors, sets and groups, which is the most that one takes; "
                       "use names again, or join small tensors into larger ones",
                       HASH_COUNT(job->claims));
    return SV_OK;
}

static int place(struct sv_job *job, const struct sv_job_request *request, json_t *key,
                 struct sv_placed **placed_p)
{
    struct sv_listing *listing;
    int rc = check_new(job, request->body);
    if (rc == SV_OK)
        rc = find_listing(job, request, &listing);
    if (rc != SV_OK)
        return rc;
    /* Room that a failed claim has left is used by the next. */
    size_t count = HASH_COUNT(job->claims);
    if (sv_buffer_bytes(&job->by_id) == count * sizeof(struct sv_placed *) &&
        sv_buffer_grow(&job->by_id, sizeof(struct sv_placed *)) == NULL)
        return sv_fail_memory();
    struct sv_placed *placed = malloc(sizeof(*placed));
    if (placed == NULL)
        return sv_fail_memory();
    *placed = (struct sv_placed){
        .id = (uint32_t)count + 1,
        .set = (uint32_t)sv_wire_int(request->body, "set"),
        .kind = sv_wire_int(request->body, "kind"),
        .opener = sv_attendee_peer(request->member),
        .key = json_incref(key),
        .name = json_incref(json_object_get(request->body, "name")),
        .definition = json_incref(json_object_get(request->body, "definition")),
        .spec = json_incref(json_object_get(request->body, "spec")),
    };
    HASH_ADD_KEYPTR(hh, job->claims, json_string_value(key), json_string_length(key), placed);
    if (placed->hh.tbl == NULL) {
        placed_free(placed);
        return sv_fail_memory();
    }
    ((struct sv_placed **)sv_buffer_data(&job->by_id))[count] = placed;
    placed->first_server = charge_servers(job, (uint64_t)sv_wire_int(request->body, "bytes"),
                                          (uint64_t)sv_wire_int(request->body, "spread"));
    if (placed->kind == SV_CLAIM_TENSOR) {
        append(&job->tensors, placed, false);
        if (placed->set != 0)
            append(listing, placed, true);
    }
    json_t *results = record(placed);
    sv_table_wake(job, json_string_value(key), results);
    json_decref(results);
    *placed_p = placed;
    return SV_OK;
}

static int check_same(const struct sv_placed *placed, const struct sv_job_request *request)
{
    const json_t *definition = json_object_get(request->body, "definition");
    if (json_equal(definition, placed->definition))
        return SV_OK;
    sv_peer_id first = placed->opener;
    sv_peer_id second = sv_attendee_peer(request->member);
    char *theirs = sv_wire_to_bytes(placed->definition, NULL);
    char *mine = sv_wire_to_bytes(definition, NULL);
    if (theirs != NULL && mine != NULL) {
        sv_error_set(SV_EMISMATCH,
                     SV_PEER_FORMAT " opens it as %.800s, but " SV_PEER_FORMAT
                                    " opened it as %.800s; open it alike everywhere",
                     SV_PEER_ARGS(second), mine, SV_PEER_ARGS(first), theirs);
        sv_error_blame(first);
        sv_error_blame(second);
    }
    free(theirs);
    free(mine);
    return sv_error_status();
}

/* Gives the key of the request's kind and name, to be released, and what has it, or NULL. */
static int look_up(struct sv_job *job, const struct sv_job_request *request, json_t **key_p,
                   struct sv_placed **placed_p)
{
    if (job->own.size[SV_ROLE_SERVER] == 0)
        return sv_fail(SV_EINVAL, "the job has no servers; start it with at least one");
    json_t *key = json_sprintf("%lld:%s", sv_wire_int(request->body, "kind"),
                               sv_wire_string(request->body, "name"));
    if (key == NULL)
        return sv_fail_memory();
    HASH_FIND(hh, job->claims, json_string_value(key), json_string_length(key), *placed_p);
    *key_p = key;
    return SV_OK;
}

int sv_placement_claim(struct sv_job *job, const struct sv_job_request *request)
{
    json_t *key;
    struct sv_placed *placed;
    int rc = look_up(job, request, &key, &placed);
    if (rc != SV_OK)
        return rc;
    rc = placed != NULL ? check_same(placed, request) : place(job, request, key, &placed);
    if (rc == SV_OK)
        sv_job_reply(job, &request->route, request->id,
                     json_pack("{sI si}", "claim", (json_int_t)placed->id, "first_server",
                               placed->first_server));
    json_decref(key);
    return rc;
}

int sv_placement_find(struct sv_job *job, const struct sv_job_request *request)
{
    json_t *key;
    struct sv_placed *placed;
    int rc = look_up(job, request, &key, &placed);
    if (rc != SV_OK)
        return rc;
    if (placed != NULL)
        sv_job_reply(job, &request->route, request->id, record(placed));
    else
        rc = sv_table_wait(job, request, json_string_value(key),
                           "no worker had opened that name with options that define it");
    json_decref(key);
    return rc;
}

int sv_placement_list(struct sv_job *job, const struct sv_job_request *request)
{
    struct sv_listing *listing;
    int rc = find_listing(job, request, &listing);
    if (rc != SV_OK)
        return rc;
    bool of_set = listing != &job->tensors;
    const struct sv_placed *last = by_id(job, sv_wire_int(request->body, "after"), SV_CLAIM_TENSOR);
    const struct sv_placed *tensor = last != NULL ? last->next[of_set] : listing->first;
    json_t *page = json_array();
    for (size_t bytes = 0; tensor != NULL && bytes < PAGE_BYTES; tensor = tensor->next[of_set]) {
        if (json_array_append_new(page, record(tensor)) != 0) {
            json_decref(page);
            return sv_fail_memory();
        }
        bytes += RECORD_BYTES + json_string_length(tensor->name) + json_string_length(tensor->spec);
    }
    json_t *results = json_pack("{so sb}", "tensors", page, "more", tensor != NULL);
    if (results == NULL)
        return sv_fail_memory();
    sv_job_reply(job, &request->route, request->id, results);
    return SV_OK;
}

void sv_placement_free(struct sv_job *job)
{
    struct sv_placed *placed = job->claims, *next;
    HASH_CLEAR(hh, job->claims);
    for (; placed != NULL; placed = next) {
        next = placed->hh.next;
        placed_free(placed);
    }
    sv_buffer_free(&job->by_id);
    free(job->server_bytes);
}
