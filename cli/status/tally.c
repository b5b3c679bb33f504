/* Saying a thing once for all the members of which it holds, so that a large job reads briefly. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "cli/status/status.h"
#include "ps/control/status/status.h"
#include "ps/control/wire/wire.h"

enum {
    MAX_LINES = 16,
    MAX_RUNS = 12,
    NAMES_BYTES = 1024,
};

bool sv_status_is(const json_t *object, const char *field, const char *value)
{
    return strcmp(sv_wire_string(object, field), value) == 0;
}

static bool share(const json_t *a, const json_t *b, const char *field)
{
    return json_equal(json_object_get(a, field), json_object_get(b, field));
}

bool sv_status_in_run(const json_t *member, const json_t *run)
{
    json_int_t rank = sv_wire_int(member, "rank");
    return rank >= sv_wire_int(run, "first") && rank <= sv_wire_int(run, "last") &&
           share(member, run, "party") && share(member, run, "role");
}

/* The "first" or "last" rank of a run of peers, or a member's own; -1 if it has none yet. */
static json_int_t end_of(const json_t *item, const char *end)
{
    const json_t *rank = json_object_get(item, json_object_get(item, end) != NULL ? end : "rank");
    return json_is_integer(rank) ? json_integer_value(rank) : -1;
}

static bool same_kind(const json_t *a, const json_t *b)
{
    return share(a, b, "party") && share(a, b, "role") &&
           strcmp(sv_wire_string(a, "group"), sv_wire_string(b, "group")) == 0 &&
           (end_of(a, "first") < 0) == (end_of(b, "first") < 0);
}

/* Name the items from start to before end, which are of one kind. */
static void name_kind(FILE *out, const json_t *items, size_t start, size_t end)
{
    const json_t *head = json_array_get(items, start);
    json_int_t count = 0;
    for (size_t i = start; i < end; i++)
        count += end_of(json_array_get(items, i), "last") -
                 end_of(json_array_get(items, i), "first") + 1;
    bool ranked = end_of(head, "first") >= 0;
    if (!ranked)
        fprintf(out, "%lld unranked ", count);
    fprintf(out, "%s%s%s", sv_wire_int(head, "party") > 0 ? "attached " : "",
            sv_wire_string(head, "role"), count > 1 ? "s" : "");
    for (size_t i = start, runs = 0; ranked && i < end; i++) {
        if (runs++ == MAX_RUNS) {
            fprintf(out, ", ... (%lld in all)", count);
            break;
        }
        json_int_t first = end_of(json_array_get(items, i), "first"),
                   last = end_of(json_array_get(items, i), "last");
        while (i + 1 < end && end_of(json_array_get(items, i + 1), "first") == last + 1)
            last = end_of(json_array_get(items, ++i), "last");
        fprintf(out, "%s %lld", runs > 1 ? "," : "", first);
        if (last > first)
            fprintf(out, "-%lld", last);
    }
    if (!sv_status_is(head, "group", ""))
        fprintf(out, " of \"%s\"", sv_wire_string(head, "group"));
}

/* Members, or runs of peers, as in "workers 0-3, 7 and server 1". Returns text. */
static const char *name_members(const json_t *members, char text[NAMES_BYTES])
{
    FILE *out = fmemopen(text, NAMES_BYTES, "w");
    if (out == NULL)
        return "some members";
    for (size_t start = 0, end = 0; start < json_array_size(members); start = end) {
        while (end < json_array_size(members) &&
               same_kind(json_array_get(members, start), json_array_get(members, end)))
            end++;
        fprintf(out, "%s", start > 0 ? " and " : "");
        name_kind(out, members, start, end);
    }
    bool fits = ftell(out) < NAMES_BYTES;
    if (fclose(out) != 0 || !fits)
        memcpy(text + NAMES_BYTES - sizeof("..."), "...", sizeof("..."));
    return text;
}

void sv_tally_add(json_t *tally, json_t *member, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    json_t *text = json_vsprintf(format, args);
    va_end(args);
    const char *key = json_string_value(text);
    if (json_object_get(tally, key) == NULL)
        json_object_set_new(tally, key, json_array());
    json_t *members = json_object_get(tally, key);
    if (json_array_get(members, json_array_size(members) - 1) != member)
        json_array_append(members, member);
    json_decref(text);
}

void sv_tally_flush(json_t *tally, json_t *lines)
{
    size_t count = 0;
    for (void *at = json_object_iter(tally); at != NULL && count++ < MAX_LINES;
         at = json_object_iter_next(tally, at)) {
        char names[NAMES_BYTES];
        json_t *who = sv_report_text(name_members(json_object_iter_value(at), names));
        json_array_append_new(
            lines, json_sprintf("%s: %s", json_string_value(who), json_object_iter_key(at)));
        json_decref(who);
    }
    if (json_object_size(tally) > MAX_LINES)
        json_array_append_new(lines, json_sprintf("and %zu more such lines; --json has them",
                                                  json_object_size(tally) - MAX_LINES));
    json_decref(tally);
}
