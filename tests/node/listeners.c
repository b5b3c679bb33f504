/* Matching a process's descriptors with the kernel's tables of sockets. */
#include "tests/node/listeners.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/suite.h"

#define MOST_FIELDS 10

/* How many of its descriptors lead to this target, or to any for NULL. */
static int count_links(pid_t pid, const char *wanted)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/fd", (int)pid);
    DIR *folder = opendir(path);
    ck_assert_ptr_nonnull(folder);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(folder)) != NULL;) {
        char target[64] = "";
        count += readlinkat(dirfd(folder), entry->d_name, target, sizeof(target) - 1) > 0 &&
                 (wanted == NULL || strcmp(target, wanted) == 0);
    }
    closedir(folder);
    return count;
}

int descriptors_count(pid_t pid)
{
    return count_links(pid, NULL);
}

static bool owns(pid_t pid, const char *inode)
{
    char target[64];
    snprintf(target, sizeof(target), "socket:[%s]", inode);
    return count_links(pid, target) > 0;
}

static bool read_inet(pid_t pid, char **fields, int count, struct listener *listener)
{
    if (count < 10 || strcmp(fields[3], "0A") != 0 || !owns(pid, fields[9]))
        return false;
    char *colon;
    *listener = (struct listener){ .inet.sin_family = AF_INET, .bytes = sizeof(listener->inet) };
    listener->inet.sin_addr.s_addr = (in_addr_t)strtoul(fields[1], &colon, 16);
    listener->inet.sin_port = htons((uint16_t)strtoul(colon + 1, NULL, 16));
    return true;
}

static bool read_local(pid_t pid, char **fields, int count, struct listener *listener)
{
    if (count < 8 || strcmp(fields[3], "00010000") != 0 || !owns(pid, fields[6]))
        return false;
    *listener = (struct listener){ .local.sun_family = AF_UNIX };
    snprintf(listener->local.sun_path + 1, sizeof(listener->local.sun_path) - 1, "%s",
             fields[7] + 1);
    listener->bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(fields[7]));
    return true;
}

/* A table that changes while it is read can show a row twice. */
static bool is_new(const struct listener *listeners, int found)
{
    for (int i = 0; i < found; i++)
        if (memcmp(&listeners[i].any, &listeners[found].any, listeners[found].bytes) == 0)
            return false;
    return true;
}

int listeners_find(pid_t pid, struct listener *listeners, int room)
{
    int found = 0;
    for (int local = 0; local <= 1; local++) {
        FILE *table = fopen(local ? "/proc/net/unix" : "/proc/net/tcp", "r");
        ck_assert_ptr_nonnull(table);
        for (char line[512]; found < room && fgets(line, sizeof(line), table) != NULL;) {
            char *fields[MOST_FIELDS], *rest = line;
            int count = 0;
            while (count < MOST_FIELDS && (fields[count] = strtok_r(rest, " \n", &rest)) != NULL)
                count++;
            found += (local ? read_local : read_inet)(pid, fields, count, &listeners[found]) &&
                     is_new(listeners, found);
        }
        fclose(table);
    }
    return found;
}
