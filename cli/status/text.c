/* A job's status for a person: the findings, and then a section for each topic. */
#include <stdio.h>
#include <string.h>

#include "cli/status/status.h"
#include "cli/text.h"
#include "ps/control/wire/wire.h"

enum {
    MAX_WAITS_EACH = 3,
    MAX_SINGLE_MEMBERS = 16 /* in a larger job, only those in trouble get a line each */
};

/* Frees lines. */
static void print_section(const char *title, json_t *lines)
{
    size_t i;
    const json_t *line;
    if (json_array_size(lines) > 0)
        printf("\n%s\n", title);
    json_array_foreach(lines, i, line) {
        fputs("  ", stdout);
        sv_cli_print_text(stdout, json_string_value(line));
        putchar('\n');
    }
    json_decref(lines);
}

static void print_tally(const char *title, json_t *tally)
{
    json_t *lines = json_array();
    sv_tally_flush(tally, lines);
    print_section(title, lines);
}

/* Members that wait for the same thing share a line, which has the age of the oldest. */
static void print_waits(const json_t *members)
{
    json_t *ages = json_object(), *tally = json_object(), *member, *wait;
    size_t i, j;
    json_array_foreach(members, i, member)
        json_array_foreach(json_object_get(member, "waits"), j, wait)
            if (sv_cli_json_number(wait, "age_s") >
                sv_cli_json_number(ages, sv_wire_string(wait, "text")))
                json_object_set(ages, sv_wire_string(wait, "text"), json_object_get(wait, "age_s"));
    /* List every member's first wait before anyone's second, so that the cap hides no member. */
    for (j = 0; j <= MAX_WAITS_EACH; j++) {
        json_array_foreach(members, i, member) {
            const json_t *waits = json_object_get(member, "waits");
            const char *text = sv_wire_string(json_array_get(waits, j), "text");
            json_int_t left = (json_int_t)json_array_size(waits) - (json_int_t)j;
            if (left > 0 && j < MAX_WAITS_EACH)
                sv_tally_add(tally, member, "[%.0f s] %s", sv_cli_json_number(ages, text), text);
            else if (left > 0)
                sv_tally_add(tally, member, "%lld more", left + sv_wire_int(member, "more_waits"));
        }
    }
    json_decref(ages);
    print_tally("Waits", tally);
}

static void tell_member(json_t *tally, json_t *member)
{
    sv_tally_add(tally, member, "pid %lld on %s, %s%s, heard %.1f s ago",
                 sv_wire_int(member, "pid"), sv_wire_string(member, "host"),
                 sv_wire_string(member, "state"),
                 json_is_true(json_object_get(member, "restarted")) ? ", restarted" : "",
                 sv_cli_json_number(member, "silent_s"));
}

static void print_members(const json_t *members)
{
    json_t *singles = json_object(), *hosts = json_object(), *lines = json_array(), *member;
    size_t i;
    json_array_foreach(members, i, member) {
        bool is_plain =
            (sv_status_is(member, "answer", "full") || sv_status_is(member, "state", "left")) &&
            !json_is_true(json_object_get(member, "restarted"));
        if (is_plain && json_array_size(members) > MAX_SINGLE_MEMBERS)
            sv_tally_add(hosts, member, "on %s, %s", sv_wire_string(member, "host"),
                         sv_wire_string(member, "state"));
        else
            tell_member(singles, member);
    }
    sv_tally_flush(singles, lines);
    sv_tally_flush(hosts, lines);
    print_section("Members", lines);
}

static void print_links(const json_t *members)
{
    json_t *tally = json_object(), *member, *link;
    size_t i, j;
    json_array_foreach(members, i, member) {
        json_t *paths = json_object(), *lines = json_array(), *line;
        json_array_foreach(json_object_get(member, "links"), j, link)
            sv_tally_add(paths, link, "%s, %s%s%s", sv_wire_string(link, "path"),
                         sv_wire_string(link, "state"), sv_status_is(link, "why", "") ? "" : ": ",
                         sv_wire_string(link, "why"));
        sv_tally_flush(paths, lines);
        json_array_foreach(lines, j, line)
            sv_tally_add(tally, member, "to %s", json_string_value(line));
        if (sv_wire_int(member, "more_links") > 0)
            sv_tally_add(tally, member, "%lld more", sv_wire_int(member, "more_links"));
        json_decref(lines);
    }
    print_tally("Links", tally);
}

static void print_counters(const json_t *members, const char *role)
{
    json_t *sums = json_object(), *lines = json_array(), *member, *value;
    const char *name;
    size_t i;
    json_array_foreach(members, i, member)
        if (sv_status_is(member, "role", role))
            json_object_foreach(json_object_get(member, "counters"), name, value)
                json_object_set_new(
                    sums, name, json_integer(sv_wire_int(sums, name) + json_integer_value(value)));
    json_object_foreach(sums, name, value) {
        char text[SV_CLI_SIZE_TEXT_BYTES];
        snprintf(text, sizeof(text), "%lld", json_integer_value(value));
        if (strstr(name, "_bytes") != NULL)
            sv_cli_size_text((uint64_t)json_integer_value(value), text);
        json_array_append_new(lines, json_sprintf("%-17s %s", name, text));
    }
    json_decref(sums);
    char title[64];
    snprintf(title, sizeof(title), "Counters, summed over the %ss that answered", role);
    print_section(title, lines);
}

void sv_status_print(const json_t *status)
{
    const json_t *members = json_object_get(status, "members");
    const json_t *own = json_array_get(json_object_get(status, "parties"), 0);
    json_int_t workers = sv_wire_int(own, "workers"), servers = sv_wire_int(own, "servers");
    printf("A job of %lld worker%s and %lld server%s; its scheduler is ", workers,
           workers == 1 ? "" : "s", servers, servers == 1 ? "" : "s");
    sv_cli_print_text(stdout, sv_wire_string(json_object_get(status, "scheduler"), "where"));
    putchar('\n');
    json_t *findings = json_object_get(status, "findings");
    print_section("Findings", json_array_size(findings) > 0
                                  ? json_incref(findings)
                                  : json_pack("[s]", "none: all answer, and nothing is stuck"));
    print_waits(members);
    print_members(members);
    print_links(members);
    print_counters(members, "worker");
    print_counters(members, "server");
}
